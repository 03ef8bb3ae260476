/* trainer.remote: the keys, what they go with, and setting an engine up to use block servers. */
#pragma once

#include "models/load.h"
#include "remote_schedule.h"
#include "stages/trainer/startup/layout.h"

typedef struct {
    text_list endpoints;
    const char *key;
    int type;
    int64_t in_flight;
    interval timeout, wait;
} remote_settings;

extern const option remote_options[];
bool remote_check(const remote_settings *settings, const layout_settings *laid_out, error *err);

typedef struct {
    link_key key;
    fingerprint model;
    relay *relay; /* NULL while the layers are here */
    remote_schedule *schedule;
    /* Some replica has abandoned a batch, so the run ends before the next update: for a stop, unless it `timed_out`. */
    bool abandoned, timed_out;
} remote_client;

/* Once it is known what trains: checks that it can train with remote layers, and reads the key. */
bool remote_settle(remote_client *self, stage *owner, const remote_settings *settings,
                   const model_architecture *architecture, const adapter_settings *adapter, error *err);
/* Hashes the layers in the model's files, to tell the servers' by, and starts dialling. */
bool remote_connect(remote_client *self, stage *owner, const remote_settings *settings, const model_source *source,
                    int64_t seed, engine *of, error *err);

/* Adds the speed in each direction, the wait and the traffic to a step's record. */
void remote_add_figures(remote_client *self, json_t *record);
/* Leaves the traffic so far out of the next. */
void remote_drop_figures(remote_client *self);

/* Before the replicas' summaries are added up: notes whether this replica has abandoned its batch. */
void remote_vote(const remote_client *self, step_summary *own);
/* Afterwards: returns whether any replica has. */
bool remote_read_votes(remote_client *self, const step_summary *total);
/* False, with the cause, if it has timed out. */
bool remote_check_outcome(const remote_client *self, error *err);
