/* A model that is only asked for logits, of one image at a time or of a ragged batch of texts. generator.h can
 * borrow it. */
#pragma once

#include "image/framing.h"
#include "models/frozen_base.h"

typedef struct {
    model_source source;
    model_architecture architecture;
    model_tuning tuning;
    image_framing framing; /* of a vision model, to which an image is one id */
    bool takes_batches;    /* set it before inference_load */
    /* From inference_load on. */
    device *device;
    int64_t most_ids, most_texts; /* of a text; in a pass */
    model *model;
    ragged_batch rows;
    tape tape;
    float *device_logits, *logits; /* the second is on the host; [most_texts, model_outputs] */
} inference;

/* Reads the config of a model, an adapter or a run. A classifier keeps its head. */
bool inference_open(inference *self, const char *typed, error *err);
/* The whole model in one process. */
model_spec inference_spec(const inference *self);
/* The most ids that the model takes at once. */
int64_t inference_context(const inference *self);
/* Takes over the device, and refuses a model that it cannot hold. */
bool inference_load(inference *self, device *on, int64_t most_ids, error *err);
/* Loads it again if `most_ids` is more than it has room for. */
bool inference_make_room(inference *self, int64_t most_ids, error *err);
/* Opens and loads on a counting device, which checks every name, shape and type and reads no weight. */
bool inference_outline(inference *self, const char *typed, error *err);
void inference_close(inference *self);

/* The logits of an image, framed as `framing` says. */
const float *inference_image_logits(inference *self, const uint8_t *pixels);

/* Whether one pass takes so many texts, which have so many ids together. */
bool inference_pass_fits(const inference *self, int64_t texts, int64_t ids);
/* A classifier's logits, [records, model_outputs], for a batch that fits one pass. */
const float *inference_batch_logits(inference *self, const data_batch *batch);
