/* Prompts to generate from, as the loader hands them to the trainer: a line of JSON for each record, in the data's
 * order.
 *
 *   {place, ids, is_chat}   FILE:LINE; the prompt; whether an assistant's turn follows it
 *   {place, error}          for a record that gives no prompt
 *
 * For `gradpipe generate --input`, the trainer starts `gradpipe-loader prompts INPUT OPTIONS`, and reads its standard
 * output. OPTIONS is a JSON object of texts: tokenizer and adapter_folder, as tokenizer_open_adapted takes them; system
 * and variables, for the template; the loader's keys for fields and files, such as prompt_field; and the flags is_raw,
 * has_lines, fields_are_optional and fields_are_the_runs. Each line also has its `line`. The loader prints its own
 * errors.
 *
 * For `gradpipe eval --score`, the lines lie at the start of the loader's segment, and its fact `data` has their size
 * as `prompts_bytes`. Each line also has the `record`, and its `answer` if it has one: a text, or a list of
 * texts that are each right. None has an `error`. */
#pragma once

#include "wire/stage.h"

#define PROMPTS_TOOL "prompts"
#define PROMPTS_BYTES_KEY "prompts_bytes"

/* Whether the command is `eval` with --score or --program. */
static inline bool prompts_are_wanted(const stage *self) {
    return stage_command_is(self, "eval") &&
           (json_get_text(self->arguments, "score") || json_get_text(self->arguments, "program"));
}
