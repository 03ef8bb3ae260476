/* The model that a tuned one started from: an adapter's base, or the run.model of a run that trained every weight. */
#pragma once

#include "generate/inference.h"

/* Whether the model is an adapter, or is in a run that started from trained weights. */
bool base_model_exists(const inference *tuned);
/* Opens it, as inference_open does. Refuses weights that have changed since the run read them. */
bool base_model_open(const inference *tuned, inference *out, error *err);
