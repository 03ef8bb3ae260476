/* The model whose layers a server holds: its files, the memory that those layers need, and loading them. */
#pragma once

#include "remote/fingerprint.h"
#include "settings.h"
#include "worker.h"

typedef struct {
    const server_settings *settings;
    model_source source;
    model_architecture architecture;
    frozen_home frozen;
    fingerprint fingerprint;
} served_model;

/* Reads the architecture, and samples the weights for the fingerprint. The settings must outlive it. */
bool served_model_open(served_model *self, const server_settings *settings, error *err);

call_shape served_model_largest_call(const served_model *self);
/* The most host memory that the queued calls and their answers take. */
int64_t served_model_queue_bytes(const served_model *self);
/* Refuses layers or a queue that the machine cannot hold. `bytes` gets what the layers take of the device. */
bool served_model_check_fit(const served_model *self, device *on, int64_t *bytes, error *err);

/* Makes a worker with these layers' weights, and adds their hashes to the fingerprint. */
bool served_model_load(served_model *self, device *on, layer_range layers, worker **out, error *err);
