/* Where most chats have the same prompt, what sets their answers apart must be elsewhere in the record. This tells
 * whether an unused field is that place. */
#pragma once

#include "base/text.h"

/* Hashes of one chat that has the field. `value` is 0 for an id, a URL, a date or a copy of the answer. */
typedef struct {
    uint64_t prompt, answer, value;
} prompt_sample;

/* Of the chats whose prompt is a shared one. */
typedef struct {
    size_t chats, different_values;
} prompt_sharing;

/* `all_chats` also counts those without the field. Reorders the samples. */
bool shared_prompts_lack_input(prompt_sample *samples, size_t count, size_t all_chats, prompt_sharing *out);
