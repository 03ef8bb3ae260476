#include "accumulator.h"

#include <string.h>

#include "base/pulse.h"

static float *new_blocks(int64_t count) {
    return allocate((size_t)count, BLOCK_FLOATS * sizeof(float));
}

accumulator accumulator_new(range_list ranges) {
    accumulator self = {.ranges = ranges};
    EACH (range, &ranges)
        self.blocks += range->count;
    self.sum = new_blocks(self.blocks);
    return self;
}

void accumulator_free(accumulator *self) {
    free(self->sum);
    free(self->held_back);
    free(self->part);
}

bool accumulator_is_finite(const accumulator *self, const float *flat) {
    EACH (range, &self->ranges)
        for (int64_t block = range->first; block < range->first + range->count; block++)
            if (!block_is_finite(flat + block * BLOCK_FLOATS))
                return false;
    return true;
}

static void add_block(float *restrict to, const float *restrict from, float weight) {
    for (int i = 0; i < BLOCK_FLOATS; i++)
        to[i] += from[i] * weight;
}

void accumulator_add(accumulator *self, const float *flat, float weight) {
    float *to = self->sum;
    EACH (range, &self->ranges) {
        for (int64_t block = range->first; block < range->first + range->count; block++, to += BLOCK_FLOATS) {
            if (!self->has_sum)
                memset(to, 0, BLOCK_FLOATS * sizeof *to);
            add_block(to, flat + block * BLOCK_FLOATS, weight);
        }
        pulse();
    }
    self->has_sum = true;
}

void accumulator_empty(accumulator *self) {
    self->has_sum = false;
}

static void read_block(const accumulator *self, int64_t block, float *out) {
    if (self->has_sum)
        memcpy(out, self->sum + block * BLOCK_FLOATS, BLOCK_FLOATS * sizeof *out);
    else
        memset(out, 0, BLOCK_FLOATS * sizeof *out);
    if (self->held_back)
        add_block(out, self->held_back + block * BLOCK_FLOATS, 1);
}

void accumulator_encode(const accumulator *self, codec format, block_range range, char *out) {
    for (int64_t i = 0; i < range.count; i++) {
        float values[BLOCK_FLOATS];
        read_block(self, range.first + i, values);
        codec_encode(format, values, out + i * codec_block_bytes(format));
    }
}

static float *part_block(const accumulator *self, int64_t block) {
    CHECK(block >= self->owned.first && block < self->owned.first + self->owned.count);
    return self->part + (block - self->owned.first) * BLOCK_FLOATS;
}

void accumulator_own(accumulator *self, block_range owned) {
    if (owned.count != self->owned.count) {
        free(self->part);
        self->part = new_blocks(owned.count);
    }
    self->owned = owned;
    for (int64_t block = owned.first; block < owned.first + owned.count; block++)
        read_block(self, block, part_block(self, block));
}

bool accumulator_add_to_part(accumulator *self, codec format, block_range range, const char *bytes) {
    for (int64_t i = 0; i < range.count; i++) {
        float values[BLOCK_FLOATS];
        codec_decode(format, bytes + i * codec_block_bytes(format), values);
        if (!block_is_finite(values))
            return false;
        add_block(part_block(self, range.first + i), values, 1);
    }
    return true;
}

void accumulator_encode_part(const accumulator *self, codec format, block_range range, char *out) {
    for (int64_t i = 0; i < range.count; i++)
        codec_encode(format, part_block(self, range.first + i), out + i * codec_block_bytes(format));
}

static void hold_back(accumulator *self, codec format, int64_t block, const char *result) {
    float meant[BLOCK_FLOATS], sent[BLOCK_FLOATS];
    char encoded[sizeof meant];
    if (block >= self->owned.first && block < self->owned.first + self->owned.count) {
        memcpy(meant, part_block(self, block), sizeof meant);
        codec_decode(format, result + block * codec_block_bytes(format), sent);
    } else if (self->has_sum) {
        read_block(self, block, meant);
        codec_encode(format, meant, encoded);
        codec_decode(format, encoded, sent);
    } else {
        return;
    }
    add_block(meant, sent, -1);
    if (!block_is_finite(meant))
        memset(meant, 0, sizeof meant);
    memcpy(self->held_back + block * BLOCK_FLOATS, meant, sizeof meant);
}

void accumulator_settle(accumulator *self, codec format, const char *result) {
    if (format != CODEC_NONE && !self->held_back)
        self->held_back = new_blocks(self->blocks);
    for (int64_t block = 0; self->held_back && block < self->blocks; block++)
        hold_back(self, format, block, result);
    accumulator_empty(self);
    pulse();
}

double accumulator_unpack(const accumulator *self, codec format, const char *result, float *flat) {
    double lanes[BLOCK_FLOATS] = {0}, total = 0;
    EACH (range, &self->ranges) {
        for (int64_t block = range->first; block < range->first + range->count; block++) {
            float *values = flat + block * BLOCK_FLOATS;
            codec_decode(format, result, values);
            result += codec_block_bytes(format);
            for (int i = 0; i < BLOCK_FLOATS; i++)
                lanes[i] += (double)values[i] * values[i];
        }
        pulse();
    }
    for (int i = 0; i < BLOCK_FLOATS; i++)
        total += lanes[i];
    return total;
}
