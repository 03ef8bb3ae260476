/* Which sequences the generator's next pass takes, and how much of each. It does no maths.
 *
 * The first `most_sequences` are *active*. One *starts* when the cache has room for all its ids, and takes over the
 * longest start that it has in common with another text in the cache. If an earlier sequence is still reading a longer
 * one, it waits for that. A pass has one token of each sequence that is past its prompt, and is filled with pieces of
 * prompts. When the cache runs out, the latest sequence gives up its place there, and later reads its ids again.
 *
 * Texts that have stopped are *kept* in the cache while there is room. A state cannot go back, and a window forgets, so
 * for such a model a sequence also leaves a copy of itself where another was seen to part from it. */
#pragma once

#include "generate/generator.h"
#include "nn/cache/kv_cache.h"

typedef struct {
    generation_request request;
    token_list ids; /* the prompt, and what was added */
    /* From its start on. */
    bool started;
    int64_t skipped; /* the first ids, which it has slid past */
    bool is_long;    /* see the architecture's short_positions */
    cached_text text;
    int64_t copy_at; /* the length at which a copy is to be kept; or 0 */
} sequence;

typedef VECTOR(sequence *) sequence_list;

typedef struct {
    /* Set these, and zero the rest. */
    kv_cache *cache;
    int64_t context, prompt_rows, short_positions;
    int64_t most_sequences, most_kept, pass_tokens;

    sequence_list sequences; /* unfinished, in the order of their submission */
    sequence_list kept;      /* the one that was used last comes last */
    /* The pass that is planned. A piece is a target if it reaches the end of its sequence's ids. */
    sequence_list planned;
    VECTOR(text_piece) pieces;
    VECTOR(const cached_text *) texts;
} scheduler;

void scheduler_free(scheduler *self);

void scheduler_add(scheduler *self, const generation_request *request);
/* Takes it off the unfinished ones, and may free it. */
void scheduler_finish(scheduler *self, sequence *ended);
void scheduler_forget(scheduler *self);

/* With any sequence unfinished, the pass has at least one token. */
void scheduler_plan(scheduler *self);
/* After the pass. Then add an id to each sequence whose piece was a target, or finish it. */
void scheduler_advance(scheduler *self);
