/* The tensors of an `inspect` record as a table. */
#pragma once

#include "base/json.h"

/* Each line starts with a newline and is indented. Within `columns`, unless that is 0, it has fewer figures. */
void tensor_text_add(buffer *out, const json_t *tensors, int columns);
