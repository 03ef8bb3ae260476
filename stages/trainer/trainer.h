/* A trainer, and the map of its files. Read loop.c and step.c first.
 *
 * These have the whole trainer:
 *   startup.h      from the options to go
 *   loop.h         the steps, and what lies between them; evaluation.h, ending.h and rescue.h are parts of that
 *   step.h         one step
 *   reporting.h    what the logger is told
 *   member.h       a swarm's course, in place of one step after another
 *
 * These are its parts, and know nothing of it:
 *   engine.h       passes and the update; replay.h has its CUDA graphs
 *   feed.h, dialogue.h, snapshots.h, steering.h
 *                  its dealings with the loader, the averager, the checkpointer and the user
 *   reducer.h      the gradient's way to the sum; with shards.h
 *   state.h        all that outlives a step
 *   placement.h, layout.h, plan.h, fit.h, advice.h
 *                  its device, its teams, the memory that they need, and what fits
 *   tune.h         the adapter's options
 *   remote.h       layers on servers; with flights.h and relay.h
 *   chore.h, tasks.h, records.h, inspect.h, profiling.h, speed.h
 *                  what is due, and the figures
 *
 * generate.h, predict.h and doctor.h are commands of their own, outside any pipeline. */
#pragma once

#include "chore.h"
#include "fit.h"
#include "models/load.h"
#include "nn/schedule.h"
#include "profiling.h"
#include "reducer.h"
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
    interval eval_every, inspect_every, profile_every;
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
    figure base_hash; /* of the base's weights, on rank 0; empty where nothing has needed it */
    model_config config;
    placement placement;
    layout layout;
    plan_subject subject;
    int64_t pass_tokens, gpu_offload_rung;
    engine *engine;
    state_table state;
    feed feed;
    dialogue dialogue;
    reducer reducer;
    remote_client remote;
    snapshots *snapshots; /* NULL on a rank that another saves for */

    /* From the other stages. */
    int64_t steps, micro_rows;
    int64_t held_out_batches[SPLIT_COUNT];
    bool saves_at_end;
    task_list tasks;

    /* While it trains. */
    steering steering;
    bool state_is_changing;      /* from a verdict to the end of its update */
    struct swarm_member *member; /* NULL outside a swarm */
    speed_meter speed;
    profiling profiling;
    chore saving, evaluating, inspecting;
    double logger_wait, checkpointer_wait; /* since the last step's record */
    json_t *frozen_figures;                /* see inspect.h */
} trainer;
