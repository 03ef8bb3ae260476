/* Completes prompts on a session's model, many at once, and hands out the completions in the order of the prompts. */
#pragma once

#include "generate/generator.h"
#include "stages/trainer/commands/session.h"

enum { USUAL_TEXT_TOKENS = 100, USUAL_CHAT_TOKENS = 512 };

typedef struct {
    json_t *note;        /* the caller's; or NULL */
    token_list ids;      /* that were added, without the one that stopped it */
    stop_reason stopped; /* STOP_NONE while it goes on */
    char *fault;         /* why there is no completion; or NULL */
} completion;

typedef bool completion_taker(const completion *made, void *context, error *err);

typedef struct {
    const token_list *ids;
    bool is_chat; /* so the end of a turn stops it too */
    json_t *note; /* a reference is kept */
} completer_prompt;

/* Ready once the fields before `engine` are set. The weights are read when the first prompt has been accepted, unless
 * the session has them already. */
typedef struct {
    inference_session *session;
    const session_settings *settings;
    sampling rules;
    int64_t most_tokens; /* to add; OPTION_UNSET for what the rules say, or else the usual number */
    int64_t usual_chat_tokens;
    int64_t seed;
    bool is_single;        /* one prompt at a time */
    bool slides;           /* as in generation_request */
    bool repeats;          /* a prompt that comes again gets the same sample, and not a new one */
    int64_t least_context; /* to make room for at once, since making more reads the weights again */
    completion_taker *take;
    completion_taker *on_token; /* sees the oldest completion whenever that has grown; or NULL */
    void *context;

    generator *engine;
    sampling chat_rules;
    VECTOR(completion) open; /* the oldest first */
    int64_t first_tag;
    json_t *occurrences; /* by the hash of a prompt */
} completer;

/* How many tokens the prompt may get. Fails for one that the model cannot take. */
bool completer_count_tokens(const completer *self, completer_prompt prompt, int64_t *out, error *err);
/* Reads the weights now, unless there is room for so many ids already. */
bool completer_make_room(completer *self, int64_t ids, error *err);

/* Each of these may hand out earlier completions, and fails if the taker does or the model cannot be loaded. A prompt
 * that the model cannot take becomes a completion with a fault. */
bool completer_add(completer *self, completer_prompt prompt, error *err);
/* The same for a line of wire/prompts.h, which is the note. */
bool completer_add_line(completer *self, json_t *line, error *err);
/* One forward pass. */
bool completer_step(completer *self, error *err);
bool completer_finish(completer *self, error *err);

static inline bool completer_is_busy(const completer *self) {
    return self->open.count > 0;
}

/* Hands out the oldest completion as it stands. */
bool completer_interrupt(completer *self, error *err);
/* Lets go of the model. The completer can then be used with another. */
void completer_release(completer *self);

/* The ids of such a line, in a new list. */
token_list completer_ids_of(const json_t *line);
