/* How a source's frozen weights are to be held: in which float type, and which of them in 4 bits. */
#pragma once

#include "models/load.h"
#include "models/quantization.h"

/* For model_source_open: notes which tensors the base's files have quantised. */
bool frozen_base_survey(model_source *source, const model_architecture *architecture, error *err);

/* Settles `source->to_nf4`. With QUANTIZE_AUTO the base is as its files have it, or as its adapter was tuned on it.
 * The error is worded to follow the option's name. */
bool frozen_base_choose(model_source *source, const model_architecture *architecture, quantize_choice choice,
                        error *err);

/* The float type is that of all the float matrices in the base's files; else fp32. It points into `source`. */
frozen_home frozen_base_home(const model_source *source, const model_architecture *architecture);

/* Such as "quantized to nf4" or "in mxfp4, as its files have it"; empty for a base of floats. */
file_path frozen_base_describe(const model_source *source);
