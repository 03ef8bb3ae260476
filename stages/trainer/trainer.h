/* A trainer, and the map of its files. Read loop/loop.c and loop/step.c first.
 *
 * These join the parts together, so they take the whole trainer:
 *   startup/startup.h          from the options to the first step
 *   loop/loop.h                the training loop: steps, and what the votes call for between them
 *   loop/step.h                one step
 *   loop/evaluation.h          passes over held-out rows
 *   loop/patience.h            early stopping
 *   loop/scoring.h             generated answers to held-out prompts, and their scores
 *   loop/ending.h              the end of a run; loop/rescue.h saves when another process is lost
 *   records/reporting.h        the records that draw on many parts
 *   swarm/swarm_client.h       the training loop of a swarm
 *
 * These are the parts. Each has state of its own, and none includes this file:
 *   loop/engine.h              gradient accumulation over micro-batches, and the update; with loop/cuda_graph.h
 *   loop/state.h               all that outlives a step
 *   loop/feed.h                batches from the loader
 *   loop/snapshots.h           the state, to the checkpointer
 *   loop/steering.h            the user's orders, as votes
 *   loop/samples.h             answers to a few prompts, at each evaluation
 *   loop/interval_timer.h      what is due
 *   reduce/reducer.h           the all-reduce of gradients; with reduce/shards.h
 *   reduce/averager_client.h   messages to the averager
 *   records/reporter.h         messages to the logger; records/records.h has the fields of `step` and `eval`
 *   records/tasks.h            losses by task, and spikes
 *   records/expert_load.h      how evenly a mixture uses its experts
 *   records/scores.h           a classifier's F1, confusion and worst mistakes
 *   records/inspect.h          tensors' statistics; records/profiling.h and records/speed.h have the timings
 *   remote/remote.h            layers on servers; with remote/remote_schedule.h and remote/relay.h
 *   swarm/messages.h           a swarm's orders; swarm/shared_state.h has the state that peers share
 *   startup/placement.h        the device
 *   startup/layout.h           the process groups
 *   startup/tune.h             the adapter's options
 *   memory/plan.h              the memory that a layout needs; memory/fit.h compares it with the machine's
 *   memory/savings.h           the cheapest plan that fits; with memory/saving_keys.h and memory/advice.h
 *
 * commands/ has the commands that run outside any pipeline.
 *
 * A *rank* is one trainer process in a group, and a *replica* the ranks that hold one copy of the model. A *peer* is a
 * whole run in a swarm. A *task* is a named part of the data, with a loss of its own. */
#pragma once

#include "models/frozen_base.h"
#include "models/preprocessor.h"
#include "nn/optim/schedule.h"
#include "stages/trainer/loop/interval_timer.h"
#include "stages/trainer/loop/samples.h"
#include "stages/trainer/loop/snapshots.h"
#include "stages/trainer/loop/steering.h"
#include "stages/trainer/memory/fit.h"
#include "stages/trainer/records/profiling.h"
#include "stages/trainer/records/reporter.h"
#include "stages/trainer/records/tasks.h"
#include "stages/trainer/reduce/reducer.h"
#include "stages/trainer/remote/remote.h"
#include "stages/trainer/startup/tune.h"

enum { SPIKE_LOG, SPIKE_SKIP };
enum { MOST_FAILED_IN_A_ROW = 20 };

typedef struct {
    const char *model, *from;
    int64_t seed, base_batch, speed_warmup;
    double router_balance;
    int reduce, on_spike;
    int64_t patience;
    interval eval_every, inspect_every, profile_every;
    placement_settings placement;
    layout_settings layout;
    tune_settings tune;
    sample_settings samples;
    int quantize;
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
    int64_t pass_tokens;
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
    samples samples;

    /* While it trains. */
    steering steering;
    bool state_is_changing;     /* from a verdict to the end of its update */
    struct swarm_client *swarm; /* NULL outside a swarm */
    reporter reporter;
    profiling profiling;
    interval_timer saving, evaluating, inspecting;
} trainer;
