/* Content hashes: 64-bit XXH3. They find damage and change, and do not resist forgery. */
#pragma once

#include <xxhash.h>

#include "base/text.h"

static inline uint64_t hash_bytes(uint64_t seed, const void *bytes, size_t size) {
    return XXH3_64bits_withSeed(bytes, size, seed);
}

static inline uint64_t hash_text(uint64_t seed, const char *text) {
    return hash_bytes(seed, text, strlen(text));
}

static inline uint64_t hash_number(uint64_t seed, uint64_t number) {
    return hash_bytes(seed, &number, sizeof number);
}

/* Equal to hash_bytes(0, ...) over the file's content. */
bool hash_file(const char *path, uint64_t *hash, error *err);

figure hash_hex(uint64_t hash);
