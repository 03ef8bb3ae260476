/* How `gradpipe predict --input` divides its work. The trainer has the model, and starts
 * `gradpipe-loader annotate INPUT OUT`, which reads the file and writes the result; OUT may be -.
 * They take turns on a socket, the loader's standard input, with one line
 * of JSON each:
 *
 *   trainer, once   {added, json, verbatim, encoding, separator, quoting, text_field, pair_field,
 *                    label_field, ignore_fields, fields_are_optional}
 *                   `added` lists the new columns. The rest are predict's flags, or else what the run had.
 *   loader          a list of questions: {text}, {text, pair}, {ids}, {ids, types}, or null for a record whose text is
 * empty trainer         a list of answers, each a list with a value for each new column, or null; or {index, cause} if
 * a question cannot be answered
 *
 * The loader ends the talk by exiting, and prints its own errors. If the trainer hangs up, the loader takes back its
 * output and exits in silence. */
#pragma once

#include <stdio.h>

#include "base/json.h"

enum { MOST_QUESTIONS = 1024 }; /* in one list */

/* Takes over `message`. False if the other side is gone. */
bool annotation_send(FILE *socket, json_t *message);
/* A new reference; NULL if the other side is gone. */
json_t *annotation_receive(FILE *socket);
