/* The trainer's half of `generate --input`: starts the loader on the file, and completes the prompts that it sends. */
#pragma once

#include "completer.h"

/* `options` are those of wire/prompts.h. On success, `exit_code` is the loader's, which has said why if that is not 0.
 */
bool input_file_complete(completer *with, const char *input, const json_t *options, int *exit_code, error *err);
