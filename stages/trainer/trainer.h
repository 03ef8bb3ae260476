/* What the trainer's files share: subject.c settles what is trained, planning.c how it is laid out, startup.c makes a
 * trainer, step.c takes a step, and loop.c does all that lies between steps. */
#pragma once

#include "feed.h"
#include "fit.h"
#include "member.h"
#include "models/load.h"
#include "nn/schedule.h"
#include "remote.h"
#include "snapshots.h"
#include "speed.h"
#include "steering.h"
#include "tasks.h"
#include "tune.h"

enum { SPIKE_LOG, SPIKE_SKIP };
enum { MOST_FAILED_IN_A_ROW = 20 };

typedef struct {
    const char *model, *from;
    int64_t seed, base_batch, speed_warmup;
    double label_smoothing;
    int reduce, on_spike;
    interval eval_every, inspect_every;
    placement_settings placement;
    layout_settings layout;
    tune_settings tune;
    remote_settings remote;
    optimizer_settings optimizer;
    schedule_settings schedule;
    loss_scale_settings loss_scale;
} trainer_settings;

typedef struct {
    stage *stage;
    trainer_settings settings;
    model_source source;
    model_config config;
    placement placement;
    layout layout;
    plan_subject subject;
    int64_t pass_tokens, gpu_offload_rung;
    engine *engine;
    state_table state;
    feed feed;
    reducer reducer;
    remote_client remote;
    snapshots *snapshots; /* NULL on a rank that another saves for */

    /* From the other stages. */
    int64_t steps, micro_rows;
    int64_t held_out_batches[SPLIT_COUNT];
    interval save_every;
    bool saves_at_end;
    task_list tasks;

    /* While it trains. */
    steering steering;
    swarm_member member;
    speed_meter speed;
    double saved_time, evaluated_time, inspected_time;
    double logger_wait, checkpointer_wait; /* since the last step's record */
    json_t *frozen_figures;                /* see inspect.h */
} trainer;

/* Reads the model's config and the adapter's, and settles the options that depend on them. */
bool trainer_read_model(trainer *self, error *err);
/* The facts `model`, and once the classes are known, `export`. */
void trainer_publish_model(trainer *self);
void trainer_publish_export(trainer *self);

/* In this order: the first before the fact `model`, and the others once the data is known. */
void trainer_plan_passes(trainer *self, bool training);
void trainer_settle_layout(trainer *self);
bool trainer_check_fit(trainer *self, error *err);
/* For `gradpipe check`. */
json_t *trainer_plan_report(const trainer *self);

/* Trades facts with the other stages, plans, and loads the state. Returns at go. */
bool trainer_start(trainer *self, error *err);

step_orders trainer_step(trainer *self);
/* Its pieces, of which a swarm makes another. */
step_facts step_begin(const trainer *t, int64_t step, int64_t epoch);
json_t *step_reach_verdict(trainer *t, const fed_batch *batch, step_facts *facts);
const char *step_judge(trainer *t, const json_t *verdict, const fed_batch *batch, int64_t step);
/* What the schedules call for on the way from one step to a later one, whose last batch was this. */
step_orders step_find_due(trainer *t, int64_t before, int64_t step, const fed_batch *batch);
bool step_inspects(const trainer *t, int64_t step, const fed_batch *batch);
void step_inspect(trainer *t, double targets, const float *gradient, int64_t step);
json_t *step_record(trainer *t, step_facts *facts, const json_t *verdict, double start_time);

/* member.h. In this order; all but the first two only in a swarm. */
void member_read_settings(trainer *t);
bool member_check(const trainer *t, error *err);
json_t *member_terms(const trainer *t);
void member_start(trainer *t);
/* In place of trainer_step. Returns when a vote calls for something, or after the last step. */
step_orders member_work(trainer *t);
/* It was stopped at the last step with other weights than the swarm's, so it has not finished. */
bool member_has_drifted(const trainer *t);
/* Takes over the record of an inner step of DiLoCo. */
void member_note_step(trainer *t, json_t *record, const json_t *verdict, const fed_batch *batch);

/* Takes over the fields. Rank 0 speaks for all. */
void trainer_record(trainer *self, const char *event, json_t *fields);

bool trainer_train(trainer *self, error *err);
/* For `gradpipe eval`. */
bool trainer_evaluate_only(trainer *self, error *err);
