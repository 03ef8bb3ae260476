/* A trainer, and the map of its files. Read loop/loop.c and loop/step.c first.
 *
 * These have the whole trainer:
 *   startup/startup.h      from the options to go
 *   loop/loop.h         the steps, and what lies between them; loop/evaluation.h, loop/ending.h and loop/rescue.h are
 * parts of that loop/step.h         one step records/reporting.h    what the logger is told swarm/member.h       a
 * swarm's loop, in place of one step after another
 *
 * These are its parts, and know nothing of it:
 *   loop/engine.h       passes and the update; loop/replay.h has its CUDA graphs
 *   loop/feed.h, reduce/averager client.h, loop/snapshots.h, loop/steering.h
 *                  its dealings with the loader, the averager, the checkpointer and the user
 *   reduce/reducer.h      the gradient's way to the sum; with reduce/shards.h
 *   loop/state.h        all that outlives a step
 *   startup/placement.h, startup/layout.h, memory/plan.h, memory/fit.h, memory/advice.h
 *                  its device, its process groups, the memory that they need, and what fits
 *   startup/tune.h         the adapter's options
 *   remote/remote.h       layers on servers; with remote/remote_schedule.h and remote/relay.h
 *   loop/periodic task.h, records/tasks.h, records/records.h, records/inspect.h, records/profiling.h, records/speed.h
 *                  what is due, and the figures
 *
 * commands/generate.h, commands/predict.h and commands/doctor.h are commands of their own, outside any pipeline. */
#pragma once

#include "models/load.h"
#include "models/preprocessor.h"
#include "nn/optim/schedule.h"
#include "stages/trainer/loop/periodic_task.h"
#include "stages/trainer/loop/snapshots.h"
#include "stages/trainer/loop/steering.h"
#include "stages/trainer/memory/fit.h"
#include "stages/trainer/records/profiling.h"
#include "stages/trainer/records/speed.h"
#include "stages/trainer/records/tasks.h"
#include "stages/trainer/reduce/reducer.h"
#include "stages/trainer/remote/remote.h"
#include "stages/trainer/startup/tune.h"

enum { SPIKE_LOG, SPIKE_SKIP };
enum { MOST_FAILED_IN_A_ROW = 20 };

typedef struct {
    const char *model, *from;
    int64_t seed, base_batch, speed_warmup;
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
    figure base_hash;                /* of the base's weights, on rank 0; empty where nothing has needed it */
    image_preprocessor preprocessor; /* of a vision model */
    adapter_settings adapter;        /* the source's, or the one that the options describe */
    /* Each is made once: from the model's files, when the data is known, and when the memory is planned. */
    model_architecture architecture;
    model_tuning tuning;
    model_layout model_layout;
    placement placement;
    layout layout;
    plan_inputs plan_inputs;
    int64_t pass_tokens, gpu_offload_rung;
    engine *engine;
    state_table state;
    feed feed;
    averager_client averager_client;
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
    periodic_task saving, evaluating, inspecting;
    double logger_wait, checkpointer_wait; /* since the last step's record */
    json_t *frozen_figures;                /* see records/inspect.h */
} trainer;
