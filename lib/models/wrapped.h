/* The language model inside a wrapper (formats/published/wrapper.h): its config, its names and its adapters. A family
 * knows nothing of this. It reads `text_config` as its whole config, and declares its tensors under "model.". */
#pragma once

#include "formats/adapter.h"
#include "models/architecture.h"

/* Before the family reads it. If `json` is a wrapper's config, moves it to `outer_json`, and leaves the language
 * model's in its place, with the keys that the wrapper decides. */
void wrapped_read(config_reader *reader, model_architecture *architecture);
/* Makes the architecture that of the language model alone. */
void wrapped_unwrap(model_architecture *architecture);

/* What the model calls the module or tensor that its family calls `name`. */
file_path wrapped_name(const model_architecture *architecture, const char *name);

/* For an adapter that was read from `folder`: gives its targets the model's spelling, and sets those of the towers
 * aside. */
bool wrapped_fit_adapter(const model_architecture *architecture, const char *folder, adapter_settings *adapter,
                         error *err);
