#include "formats/dtype.h"

#include "base/text.h"

const char *dtype_name(dtype type) {
    return dtype_table[type]->name;
}

const char *dtype_file_name(dtype type) {
    return dtype_table[type]->file_name;
}

const char *dtype_torch_name(dtype type) {
    return dtype_table[type]->torch_name;
}

bool dtype_from_name(const char *name, dtype *out) {
    for (*out = 0; dtype_table[*out]; ++*out)
        if (text_equal(name, dtype_name(*out)))
            return true;
    return false;
}

bool dtype_from_file_name(const char *name, dtype *out) {
    for (*out = 0; dtype_table[*out]; ++*out)
        if (text_equal(name, dtype_file_name(*out)))
            return true;
    return false;
}

int64_t dtype_block_elements(dtype type) {
    return dtype_table[type]->block_elements;
}

bool dtype_is_float(dtype type) {
    return dtype_block_elements(type) == 1;
}

bool dtype_is_whole_blocks(dtype type, int64_t count) {
    return (count & (dtype_block_elements(type) - 1)) == 0;
}

/* Kernels ask for addresses in their loops, so this shifts and does not divide. */
int64_t dtype_bytes(dtype type, int64_t count) {
    CHECK(dtype_is_whole_blocks(type, count));
    return (count >> __builtin_ctzll((uint64_t)dtype_block_elements(type))) * dtype_table[type]->block_bytes;
}

int64_t dtype_elements(dtype type, int64_t bytes) {
    return bytes / dtype_table[type]->block_bytes * dtype_block_elements(type);
}

void *dtype_at(dtype type, const void *array, int64_t index) {
    return (char *)array + dtype_bytes(type, index);
}

void dtype_widen(dtype type, const void *from, float *to, int64_t count) {
    CHECK(dtype_is_whole_blocks(type, count));
    dtype_table[type]->widen(from, to, count);
}

void dtype_widen_range(dtype type, const void *array, int64_t first, int64_t count, float *to) {
    const int64_t block = dtype_block_elements(type), end = first + count;
    for (int64_t at = first, run; at < end; at += run) {
        const int64_t skipped = at & (block - 1);
        run = skipped ? 0 : (end - at) & -block;
        if (run) {
            dtype_widen(type, dtype_at(type, array, at), to + (at - first), run);
            continue;
        }
        float whole[DTYPE_MOST_BLOCK_ELEMENTS];
        dtype_widen(type, dtype_at(type, array, at - skipped), whole, block);
        run = MIN(block - skipped, end - at);
        memcpy(to + (at - first), whole + skipped, (size_t)run * sizeof(float));
    }
}

void dtype_narrow(dtype type, const float *from, void *to, int64_t count) {
    CHECK(dtype_is_whole_blocks(type, count));
    dtype_table[type]->narrow(from, to, count);
}
