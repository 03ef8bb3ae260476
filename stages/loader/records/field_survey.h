/* Judges an unused field by its values across the records. Each value by itself may pass for a tag, but a field whose
 * values are mostly different words says something about each record, and that would be lost. So does one
 * that differs among chats with the same prompt. */
#pragma once

#include "base/json.h"
#include "shared_prompts.h"

typedef struct {
    const char *path; /* a key of `advice` */
    uint64_t words;   /* as from metadata_hash_words; 0 if the value has none, or only repeats the record's text */
    int64_t line;
    bool is_long; /* too long for a tag, and let through only by its field's name */
} short_value;

/* All that a chat has in one field which could be its input. */
typedef struct {
    const char *path; /* a key of `advice` */
    prompt_sample sample;
    int64_t line;
} chat_value;

/* The values that passed for metadata in one piece of a file, in order. Ready when zeroed. */
typedef struct {
    VECTOR(short_value) values;
    VECTOR(chat_value) of_chats;
    size_t chats;
    json_t *advice; /* from a field's path to the keys that would settle it, as {use_first, ignore_first}; or NULL */
} short_values;

void short_values_free(short_values *self);

typedef struct surveyed_field surveyed_field;

/* Ready when zeroed. Its memory does not grow with the records. */
typedef struct {
    VECTOR(surveyed_field *) fields;
    size_t chats;
} field_survey;

/* Both fail if a field turns out to hold text. Fields with few values are judged only at the finish. */
bool field_survey_add(field_survey *self, const short_values *found, const char *file, error *err);
bool field_survey_finish(const field_survey *self, error *err);
void field_survey_free(field_survey *self);
