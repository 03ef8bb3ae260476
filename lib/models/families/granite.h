/* What Granite's families share. */
#pragma once

#include "models/families/llama.h"

/* Llama's shape with its attention's biases, and Granite's four multipliers. */
llama_shape *granite_read_shape(config_reader *reader, model_architecture *config);
