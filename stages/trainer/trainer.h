/* What the trainer's files share: startup.c makes a trainer, and loop.c runs it. */
#pragma once

#include "engine.h"
#include "feed.h"
#include "nn/schedule.h"
#include "reducer.h"
#include "snapshots.h"

typedef struct {
    const char *model, *from;
    int64_t seed, replicas, threads;
    int device, kernels;
    interval eval_every;
    optimizer_settings optimizer;
    schedule_settings schedule;
} trainer_settings;

typedef struct {
    stage *stage;
    trainer_settings settings;
    model_config config;
    engine *engine;
    state_table state;
    feed feed;
    reducer reducer;
    snapshots *snapshots; /* rank 0 saves for all */

    /* From the other stages. */
    int64_t steps, micro_rows;
    int64_t held_out_batches[SPLIT_COUNT];
    interval save_every;
} trainer;

/* Trades facts with the other stages, plans, and loads the state. Returns at go. */
bool trainer_start(trainer *self, error *err);

bool trainer_train(trainer *self, error *err);
/* For `gradpipe eval`. */
void trainer_evaluate_only(trainer *self);
