/* The types that tensors are stored in: a table of traits, with one row for each type.
 *
 * A type stores its elements in *blocks* of a fixed size. The block of a float type is one element. The block of a
 * quantised type is several elements with their scale. Counts and offsets are always in elements, and they must be
 * whole blocks unless a function says otherwise. Files promise no alignment, so no stored array needs any. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Each line gives the constant DTYPE_X, and names the traits that the type's own file defines. */
#define DTYPES(T)                  \
    T(F32, fp32_traits)            \
    T(BF16, bf16_traits)           \
    T(F16, fp16_traits)            \
    T(NF4, nf4_traits)             \
    T(NF4_PLAIN, nf4_plain_traits) \
    T(FP4, fp4_traits)             \
    T(MXFP4, mxfp4_traits)         \
    T(DYNAMIC8, dynamic8_traits)   \
    T(UDYNAMIC8, udynamic8_traits)

#define DTYPE_CONSTANT(constant, traits) DTYPE_##constant,
typedef enum { DTYPES(DTYPE_CONSTANT) DTYPE_COUNT } dtype;

/* The float types, for an option's `choices`, in the enum's order. */
#define DTYPE_CHOICES "fp32|bf16|fp16"

enum { DTYPE_MOST_BLOCK_ELEMENTS = 4096 };

typedef struct {
    const char *name;       /* in options and messages: fp32 */
    const char *file_name;  /* in safetensors files: F32 */
    const char *torch_name; /* in a model's config: float32; NULL if PyTorch has no such type */
    int64_t block_elements; /* a power of two, up to DTYPE_MOST_BLOCK_ELEMENTS */
    int64_t block_bytes;    /* no more than the block's elements take as floats */
    void (*widen)(const void *from, float *to, int64_t count);
    void (*narrow)(const float *from, void *to, int64_t count); /* `to` may be `from`; NULL for the 4-bit types */
} dtype_traits;

#define DTYPE_DECLARATION(constant, traits) extern const dtype_traits traits;
DTYPES(DTYPE_DECLARATION)
/* Indexed by dtype, and ended by NULL. */
extern const dtype_traits *const dtype_table[];

const char *dtype_name(dtype type);
const char *dtype_file_name(dtype type);
const char *dtype_torch_name(dtype type);
bool dtype_from_name(const char *name, dtype *out);
bool dtype_from_file_name(const char *name, dtype *out);

int64_t dtype_block_elements(dtype type);
/* Whether each element is stored on its own, as activations and exported weights must be. */
bool dtype_is_float(dtype type);
bool dtype_is_whole_blocks(dtype type, int64_t count);

/* The size of `count` elements, and the number of elements in the whole blocks that fit into `bytes`. */
int64_t dtype_bytes(dtype type, int64_t count);
int64_t dtype_elements(dtype type, int64_t bytes);
/* The address of element `index`. */
void *dtype_at(dtype type, const void *array, int64_t index);

void dtype_widen(dtype type, const void *from, float *to, int64_t count);
/* Widens elements [first, first + count) of `array`. The range may begin and end inside a block. */
void dtype_widen_range(dtype type, const void *array, int64_t first, int64_t count, float *to);
/* A float type rounds to the nearest, ties to even. `to` may be `from`. */
void dtype_narrow(dtype type, const float *from, void *to, int64_t count);
/* Narrows to a float type and widens again, in place. */
void dtype_round(dtype type, float *x, int64_t count);
