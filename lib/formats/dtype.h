/* The floating-point types that weights are stored in. Files promise no alignment, so neither side needs any. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum { DTYPE_F32, DTYPE_BF16, DTYPE_F16 } dtype;

/* For an option's `choices`, in the enum's order. */
#define DTYPE_CHOICES "fp32|bf16|fp16"

int64_t dtype_bytes(dtype type);
const char *dtype_name(dtype type);       /* fp32 */
const char *dtype_file_name(dtype type);  /* F32 */
const char *dtype_torch_name(dtype type); /* float32 */
bool dtype_from_name(const char *name, dtype *out);
bool dtype_from_file_name(const char *name, dtype *out);

void dtype_widen(dtype type, const void *from, float *to, int64_t count);
/* Rounds to the nearest, ties to even. `to` may be `from`. */
void dtype_narrow(dtype type, const float *from, void *to, int64_t count);
/* Both, in place. */
void dtype_round(dtype type, float *x, int64_t count);
