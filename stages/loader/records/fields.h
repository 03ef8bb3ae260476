/* Tells a record's form by the names of its fields, in any letter case. docs/data.md lists the forms. */
#pragma once

#include "field_paths.h"
#include "wire/problem.h"

enum { MOST_JOINED_FIELDS = 16, MOST_IGNORED_FIELDS = 100 /* that are listed */ };

typedef struct {
    text_list text, prompt, response, reasoning, ignored; /* as the user named them; each may be empty */
    const char *label;                                    /* or NULL */
    bool classifies;
    bool names_are_optional; /* a record without the named fields is detected as usual, since tasks differ */
    text_list pair;          /* a classifier's second text, as the user named it */
    text_list label_columns; /* `label` cut at its commas, if it has any; in the order of the classes */
    head_problem problem;
    bool finds_no_pair;      /* by its usual names, since the model reads one text */
    bool keys_are_flags;     /* so errors advise --text-field, and not loader.text_field */
    bool needs_no_label;     /* a classifier's record is read for its texts alone, as to predict */
    bool is_of_earlier_run;  /* one that began before pairs were found, and before N/A meant no class */
    bool names_are_the_runs; /* and not the flags of this command, so errors do not blame those */
    bool needs_no_response;  /* a record is read for its prompt, as to generate */
} field_rules;

typedef enum { FORM_IDS, FORM_TEXT, FORM_TURNS, FORM_PAIR } record_form;

typedef enum {
    NAMED_TEXT = 1,
    NAMED_LABEL = 2,
    NAMED_PROMPT = 4,
    NAMED_RESPONSE = 8,
    NAMED_REASONING = 16,
    NAMED_PAIR = 32
} named_field;

/* How a classifier's record was written. */
typedef enum {
    TRAIT_PAIR = 1,
    TRAIT_LABEL_COLUMNS = 2,
    TRAIT_LABEL_WITHOUT_POINT = 4,
    TRAIT_LABEL_LIST = 8,
    TRAIT_SINGLE_TEXT = 16
} record_trait;

/* Fields whose texts are joined by a blank line. */
typedef struct {
    field items[MOST_JOINED_FIELDS];
    size_t count;
    bool is_named; /* by the user, so that a list among them is joined too */
} field_group;

typedef struct {
    record_form form;
    field_group body; /* the ids, the text, the turns or the prompt */
    field_group response;
    field_group pair; /* a classifier's second text; beside ids, both texts that they were made of */
    field label;      /* of several columns, the first */
    int named;        /* the named_fields that it was found by */
    int traits;       /* its record_traits */
    bool is_guessed;  /* the text is just the one field beside the label */
} record_fields;

/* A new reference to the record as it is to be read: without the fields that are ignored, and with JSON text decoded
 * where a path goes into it. */
json_t *fields_prepare(const field_rules *rules, const json_t *record);

/* Judges names alone, and passes over a null where another form fits. The error lists what the record has. */
bool fields_detect(const field_rules *rules, const json_t *record, record_fields *out, error *err);
/* Fails if a label would be dropped for want of run.task, or if another field is as likely to be the label. */
bool fields_check_label(const field_rules *rules, const json_t *record, const record_fields *found, error *err);
/* Those of the list that the record has. */
field_group fields_listed(const json_t *record, const text_list *list);

/* Whether the value is a list of turns, one turn, or the JSON text of either. */
bool fields_hold_turns(const json_t *value);
/* A string, a number or a flag. */
bool fields_is_text(const json_t *value);
/* Appends a text or a number, after a blank line if `text` has something already. */
bool fields_append_text(buffer *text, field source, error *err);
/* The same, but a list of them is joined. */
bool fields_append_texts(buffer *text, field source, error *err);
/* The same for each of the group. Among several, those that are null or empty are passed over. */
bool fields_join(buffer *text, const field_group *group, error *err);

/* Whether a field of this name can decide how a record is read; whether it is a list with an entry for each token. */
bool fields_know(const field_rules *rules, const char *name);
bool fields_hold_ids(const char *name);
bool fields_is_prompt_name(const char *name);

#define TURN_NAMES "messages|conversations|conversation"
#define PROMPT_NAMES "prompt|question|instruction|query|problem|input"
#define RESPONSE_NAMES "completion|answer|output|response|solution"
/* Each has 0 for a token that is no target. */
#define TARGET_MASK_NAMES "assistant_masks|assistant_mask|assistant_tokens_mask|completion_mask|response_mask|loss_mask"

uint64_t field_rules_hash(uint64_t seed, const field_rules *rules);
