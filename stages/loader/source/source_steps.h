/* loader.source: the steps that a command's lines make, epoch after epoch. A stream cannot be entered in the middle, so
 * the last few steps are kept for trainers that are behind, and any other is reached by running the command again and
 * skipping to a cursor, whose hash shows whether the command has repeated itself. */
#pragma once

#include "source_rows.h"

enum { SOURCE_KEPT_STEPS = 2 * BATCH_SLOTS };

typedef VECTOR(source_row) source_row_list;

typedef struct {
    source_row_list rows;
    int64_t epoch;
    bool ends_epoch;
    json_t *cursor; /* after it */
} source_step;

/* Set the first four fields, and zero the rest. */
typedef struct {
    stage *stage;
    source_rows rows;
    int64_t batch;
    bool drop_last;

    const json_t *foreign_cursor; /* a parent's cursor that belongs to other data; it means the start */
    int64_t epoch;
    bool epoch_is_fresh;                 /* no step of it has been made, or skipped */
    source_row_list ahead;               /* read ahead, since only the next row shows whether an epoch goes on */
    int64_t base_step;                   /* where the last seek put it */
    int64_t last_step;                   /* the newest step that it has made */
    json_t *base_cursor;                 /* NULL for the start */
    source_step kept[SOURCE_KEPT_STEPS]; /* a ring, by step */
    int64_t reported_step;
    json_t *warned; /* the causes that have had a warning */
} source_steps;

/* Waits for the first usable record, and leaves it in rows.record. */
bool source_open(source_steps *self, error *err);
/* Waits until it has skipped to where the fact `start` says, so that a difference is refused before go. */
bool source_resume(source_steps *self, const json_t *start, error *err);

/* `cursor` is that after `step`. Costs nothing if the steps that are kept, or soon to be made, agree with it. */
void source_seek(source_steps *self, int64_t step, const json_t *cursor);
/* Whether that step has gone by, so that only a seek brings it back. */
bool source_has_passed(const source_steps *self, int64_t step);
/* NULL unless it is kept. */
const source_step *source_step_at(const source_steps *self, int64_t step);
/* Works on the step after last_step. Never SOURCE_ENDED. */
source_state source_advance(source_steps *self, error *err);

/* After SOURCE_LATER or SOURCE_BUSY: says what it is doing, and sleeps if there is nothing to do. */
void source_wait(source_steps *self, source_state state, const port *watched);
/* Waits for the next step; for commands that serve nobody. */
bool source_await_step(source_steps *self, const source_step **out, error *err);
