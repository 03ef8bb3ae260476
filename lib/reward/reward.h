/* What a completion is worth: by a built-in score, or by a program of the user's. docs/generation.md has the rules.
 *
 * A reward never changes once it is open, so many threads may score with it at once. */
#pragma once

#include "base/json.h"
#include "text/unicode.h"

typedef struct reward reward;

enum { REWARD_USUAL_TIMEOUT_SECONDS = 60 };

/* One of the first two is set. The texts are borrowed for as long as the reward lives. */
typedef struct {
    const char *score;      /* exact, contains, last_number, json or regex:PATTERN */
    const char *program;    /* a command for sh, which is started once for each sample */
    double timeout_seconds; /* that the program has for a sample */
    /* Optional: called a few times a second while the program is waited for. */
    void (*on_wait)(void *wait_context);
    void *wait_context;
} reward_settings;

/* Starts nothing. Refuses an unknown score, and a pattern that does not compile. */
bool reward_open(const reward_settings *settings, reward **out, error *err);
void reward_free(reward *self);

/* Refuses a record's answer that the score could never be measured against. `answer` is a text, a list of texts
 * that are each right, or NULL. This needs no completion, so a whole file can be checked before anything is generated.
 */
bool reward_check_answer(const reward *self, const json_t *answer, error *err);

typedef struct {
    const json_t *record; /* all its fields */
    const json_t *answer; /* the record's own, as above */
    text_slice completion;
} reward_sample;

typedef struct {
    double total;  /* always finite */
    json_t *parts; /* a new object of the named numbers that add up to it; NULL if it was one number */
} reward_value;

/* Both texts are valid UTF-8. A program that crashes, hangs or prints anything but a score is a failure, whose text has
 * the program's last words and the completion. The caller adds where the record is from. */
bool reward_score(const reward *self, const reward_sample *sample, reward_value *out, error *err);
