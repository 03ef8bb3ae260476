/* The trainer's half of `predict --input`: starts the loader on the file, and answers its requests. */
#pragma once

#include "answers.h"
#include "text_queue.h"

/* Takes over `options`, the first message of wire/annotation.h. `out` is NULL for standard output. On success,
 * `exit_code` is the loader's, which has said why if that is not 0. */
bool answer_file(text_queue *queue, const answer_rules *rules, const char *input, const char *out, json_t *options,
                 int *exit_code, error *err);
