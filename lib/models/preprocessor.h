/* A vision model's preprocessor_config.json: how bytes become its input. image/framing.h reads the rest. */
#pragma once

#include "compute/device.h"
#include "image/framing.h"
#include "image/processor.h"
#include "models/load.h"

typedef struct {
    json_t *json; /* NULL without the file */
    bool is_timm; /* then `json` is the object that image/timm_transform.h reads */
    pixel_rule pixels;
} image_preprocessor;

/* The folder whose file counts: the adapter's if it has one, else the base's. */
const char *preprocessor_folder(const model_source *source);

/* A folder without the file gets ImageNet's figures, or those of its family's processor if there is one. A folder that
 * the first release wrote is read as it was trained, whatever its processor's class assumes by now. A failure leaves
 * nothing to free. */
bool preprocessor_read(const char *folder, const model_architecture *architecture, image_preprocessor *out, error *err);
/* That of `trained`, a run's checkpoint or final model, if it has one; else the source's. `trained` may be empty. */
bool preprocessor_read_trained(const char *trained, const model_source *source, const model_architecture *architecture,
                               image_preprocessor *out, error *err);
void preprocessor_free(image_preprocessor *self);
/* At the model's own size. */
bool preprocessor_framing(const image_preprocessor *self, image_framing *out, error *err);

/* By its name, the file for a model that was trained at this size: its own if that says so, else one that makes
 * transformers do what the loader did. A `size` of 0 is the model's own. A timm model gets no file, and NULL is
 * returned: the size goes into `config`, the config.json that is exported. */
json_t *preprocessor_export(const image_preprocessor *self, int64_t size, json_t *config);

/* The files that an export of `folder` must write anew, by name, as model_export takes them; NULL if there are none.
 * transformers would read a first release's preprocessor_config.json as other pixels than it was trained on. */
bool preprocessor_restate(const char *folder, json_t **out, error *err);
