/* The protocol of `gradpipe predict --input`. The trainer has the model, and starts
 * `gradpipe-loader annotate INPUT OUT`, which reads the file and writes the result; OUT may be -. They take turns on a
 * socket, the loader's standard input, with one line of JSON each.
 *
 * 1. The trainer sends the options, once: {added, json, verbatim, encoding, separator, quoting, text_field, pair_field,
 *    label_field, ignore_fields, fields_are_optional, text_input}. `added` lists the new columns, and `text_input` is
 *    the model's. The rest are predict's flags, or else what the run had.
 *
 * 2. The loader sends a list of requests. Each is {text}, {text, pair}, {ids}, {ids, types}, or null for a record whose
 *    text is empty.
 *
 * 3. The trainer sends a list of answers. Each is a list with a value for each new column, or null. If a request cannot
 *    be answered, the trainer sends {index, cause} in place of the list.
 *
 * Steps 2 and 3 repeat until the loader exits, which prints its own errors. If the trainer hangs up, the loader takes
 * back its output and exits in silence. */
#pragma once

#include <stdio.h>

#include "base/json.h"

enum { MOST_REQUESTS = 1024 }; /* in one list */

/* Takes over `message`. False if the other side is gone. */
bool annotation_send(FILE *socket, json_t *message);
/* A new reference; NULL if the other side is gone. */
json_t *annotation_receive(FILE *socket);
