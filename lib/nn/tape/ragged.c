#include "nn/tape/ragged.h"

#include <string.h>

#include "base/random.h"

/* The arrays lie in one buffer, on the host and on the device, so that one copy moves them all. Each row_index is
 * followed by its order. */
enum {
    IDS,
    POSITIONS = IDS + 2,
    PROMPT_PLACES = POSITIONS + 2,
    TOKEN_KEYS = PROMPT_PLACES + 2,
    OFFSETS,
    TARGET_ROWS,
    TARGET_LABELS,
    TARGET_PLACES,
    TARGET_KEYS,
    TARGET_WEIGHTS, /* most objectives do without it */
    TOKEN_TYPES,    /* these are an encoder's */
    ARRAYS = TOKEN_TYPES + 2
};

static int32_t *array_in(const ragged_batch *rows, int32_t *arrays, int which) {
    return arrays + which * (rows->capacity.tokens + 1);
}

static int32_t *staged(const ragged_batch *rows, int which) {
    return array_in(rows, rows->staging, which);
}

static int64_t arrays_bytes(const ragged_batch *rows) {
    const int64_t arrays = rows->capacity.for_encoder      ? ARRAYS
                           : rows->capacity.weighs_targets ? TOKEN_TYPES
                                                           : TARGET_WEIGHTS;
    return arrays * (rows->capacity.tokens + 1) * (int64_t)sizeof(int32_t);
}

static row_index index_in(const ragged_batch *rows, int32_t *arrays, int which) {
    return (row_index){array_in(rows, arrays, which), array_in(rows, arrays, which + 1)};
}

static int64_t image_bytes(const ragged_batch *rows) {
    return rows->capacity.image_size * rows->capacity.image_size * PIXEL_CHANNELS;
}

static int64_t pixels_bytes(const ragged_batch *rows) {
    return rows->capacity.image_size ? rows->capacity.tokens / rows->capacity.record_tokens * image_bytes(rows) : 0;
}

/* Enough to round any pass whose records have 64 tokens or more on average. */
ragged_capacity ragged_with_fillers(ragged_capacity real) {
    ragged_capacity capacity = real;
    capacity.tokens = gpu_row_bucket(real.tokens + real.tokens / 128 + 16);
    capacity.filler_tokens = capacity.tokens - real.tokens;
    return capacity;
}

void ragged_init(ragged_batch *rows, device *on, ragged_capacity capacity) {
    *rows = (ragged_batch){.capacity = capacity};
    rows->staging = allocate(1, (size_t)arrays_bytes(rows));
    int32_t *arrays = device_take(on, arrays_bytes(rows));
    rows->ids = index_in(rows, arrays, IDS);
    rows->positions = index_in(rows, arrays, POSITIONS);
    rows->prompt_places = index_in(rows, arrays, PROMPT_PLACES);
    rows->token_keys = (uint32_t *)array_in(rows, arrays, TOKEN_KEYS);
    rows->offsets = array_in(rows, arrays, OFFSETS);
    rows->target_rows = array_in(rows, arrays, TARGET_ROWS);
    rows->target_labels = array_in(rows, arrays, TARGET_LABELS);
    rows->target_places = array_in(rows, arrays, TARGET_PLACES);
    rows->target_weights = capacity.weighs_targets ? (float *)array_in(rows, arrays, TARGET_WEIGHTS) : NULL;
    rows->target_keys = (uint32_t *)array_in(rows, arrays, TARGET_KEYS);
    if (capacity.for_encoder)
        rows->token_types = index_in(rows, arrays, TOKEN_TYPES);
    rows->statistics = device_take(on, capacity.tokens * (int64_t)sizeof *rows->statistics);
    if (capacity.predicts_classes)
        rows->predictions = device_take(on, capacity.tokens * (int64_t)sizeof *rows->predictions);
    const int64_t value_bytes = capacity.value_records * capacity.value_width * (int64_t)sizeof(float);
    if (value_bytes) {
        rows->label_values = device_take(on, value_bytes);
        rows->outputs = device_take(on, value_bytes);
    }
    if (capacity.image_size)
        rows->pixels = device_take(on, pixels_bytes(rows));
    /* The next pass's rows arrive while this one's may still wait. */
    device_reserve_writes(on, 2 * (round_up(arrays_bytes(rows), GPU_UPLOAD_SLOT_BYTES) +
                                   round_up(value_bytes, GPU_UPLOAD_SLOT_BYTES) +
                                   round_up(pixels_bytes(rows), GPU_UPLOAD_SLOT_BYTES)));
}

void ragged_free(ragged_batch *rows) {
    free(rows->staging);
}

void ragged_release(ragged_batch *rows, device *on) {
    CHECK(!rows->predictions && !rows->label_values && !rows->pixels);
    device_release(on, rows->ids.index, arrays_bytes(rows));
    device_release(on, rows->statistics, rows->capacity.tokens * (int64_t)sizeof *rows->statistics);
    ragged_free(rows);
}

/* Adds positions [from, to) of a record that is the prompt's rows and then the ids. An image has no `ids`. */
static void stage_positions(ragged_batch *rows, const int32_t *ids, int64_t from, int64_t to, uint64_t key) {
    ragged_shape *shape = &rows->shape;
    const int64_t prompt = rows->capacity.prompt_rows;
    CHECK(to <= rows->capacity.record_tokens && shape->tokens + to - from <= rows->capacity.tokens);
    for (int64_t position = from; position < to; position++) {
        int64_t token = shape->tokens++;
        staged(rows, IDS)[token] = position < prompt ? -1 : ids ? ids[position - prompt] : 0;
        staged(rows, POSITIONS)[token] = (int32_t)position;
        staged(rows, PROMPT_PLACES)[token] = position < prompt ? (int32_t)position : -1;
        staged(rows, TOKEN_KEYS)[token] = (int32_t)(random_bits(key, (uint64_t)position) >> 32);
        staged(rows, TARGET_PLACES)[token] = -1;
    }
    staged(rows, OFFSETS)[++shape->records] = (int32_t)shape->tokens;
    shape->longest_record = MAX(shape->longest_record, to);
}

static void stage_record(ragged_batch *rows, const int32_t *ids, int64_t count, uint64_t key) {
    stage_positions(rows, ids, 0, rows->capacity.prompt_rows + count, key);
}

/* What an encoder reads besides, for the record of `count` ids that was staged last. `types` may be NULL. */
static void stage_for_encoder(ragged_batch *rows, const int32_t *types, int64_t count) {
    const int64_t prompt = rows->capacity.prompt_rows, start = rows->shape.tokens - count - prompt;
    const int32_t padding_id = rows->capacity.first_position - 1;
    int32_t next = rows->capacity.first_position;
    for (int64_t at = 0; at < prompt + count; at++) {
        /* Under a prompt, peft gives the model no ids to tell the padding by. */
        const bool is_padding = !prompt && staged(rows, IDS)[start + at] == padding_id;
        staged(rows, POSITIONS)[start + at] = is_padding ? padding_id : next++;
        staged(rows, TOKEN_TYPES)[start + at] = types && at >= prompt ? types[at - prompt] : 0;
    }
}

/* For an image of `length` tokens, which was staged last. */
static void mark_class_token(ragged_batch *rows, int64_t length) {
    const int64_t first = rows->shape.tokens - length;
    for (int64_t token = first; token < rows->shape.tokens; token++)
        staged(rows, IDS)[token] = token == first ? -1 : (int32_t)token;
    staged(rows, PROMPT_PLACES)[first] = 0;
}

/* `token` is -1 for a filler. */
static void stage_target(ragged_batch *rows, int64_t token, int32_t label, float weight) {
    const int64_t place = rows->shape.targets++;
    staged(rows, TARGET_ROWS)[place] = (int32_t)token;
    staged(rows, TARGET_LABELS)[place] = label;
    if (token >= 0)
        staged(rows, TARGET_PLACES)[token] = (int32_t)place;
    staged(rows, TARGET_KEYS)[place] = token >= 0 ? staged(rows, TOKEN_KEYS)[token] : 0;
    if (rows->capacity.weighs_targets)
        memcpy(staged(rows, TARGET_WEIGHTS) + place, &weight, sizeof weight);
    else
        CHECK(weight == 1 || token < 0);
}

/* The row of a target at `position` among the `length` own tokens of the record that was staged last. */
static int64_t target_row(const ragged_batch *rows, int64_t position, int64_t length) {
    return rows->shape.tokens - length + (rows->capacity.for_encoder ? -rows->capacity.prompt_rows : position);
}

/* Those of `record`, which was staged last and has `length` tokens of its own. */
static void stage_targets(ragged_batch *rows, const batch_targets *targets, int64_t record, int64_t length) {
    const int64_t first = targets_first(targets, record);
    for (int64_t i = first; i < first + targets_count(targets, record); i++) {
        const loss_target *each = &targets->all.items[i];
        const int64_t row = target_row(rows, each->position, length);
        CHECK(each->position >= 0 && each->position < length && staged(rows, TARGET_PLACES)[row] < 0);
        stage_target(rows, row, each->label, each->weight);
    }
}

static void stage_filler_records(ragged_batch *rows, int64_t records, int64_t tokens) {
    ragged_shape *shape = &rows->shape;
    const int32_t *longest = staged(rows, OFFSETS);
    while (longest[1] - longest[0] < shape->longest_record)
        longest++;
    for (int64_t record = 0; record < records; record++) {
        const int64_t length = (tokens + record) / records;
        for (int which = IDS; which <= TOKEN_KEYS; which += 2)
            memcpy(staged(rows, which) + shape->tokens, staged(rows, which) + *longest,
                   (size_t)length * sizeof(int32_t));
        if (rows->capacity.for_encoder)
            memcpy(staged(rows, TOKEN_TYPES) + shape->tokens, staged(rows, TOKEN_TYPES) + *longest,
                   (size_t)length * sizeof(int32_t));
        for (int64_t position = 0; position < length; position++)
            staged(rows, TARGET_PLACES)[shape->tokens++] = -1;
        staged(rows, OFFSETS)[++shape->records] = (int32_t)shape->tokens;
    }
    rows->fillers.records = records;
    rows->fillers.tokens = tokens;
}

/* Adds the fewest records that round both counts. None is empty, or longer than the longest. */
static void round_records(ragged_batch *rows) {
    ragged_shape *shape = &rows->shape;
    for (int64_t records = gpu_record_bucket(shape->records);; records = gpu_record_bucket(records + 1)) {
        const int64_t more = records - shape->records, tokens = gpu_row_bucket(shape->tokens + more);
        if (tokens > rows->capacity.tokens)
            break;
        if (tokens - shape->tokens <= more * shape->longest_record) {
            stage_filler_records(rows, more, tokens - shape->tokens);
            break;
        }
    }
    shape->longest_record = MIN(gpu_length_bucket(shape->longest_record), rows->capacity.record_tokens);
}

static void round_sizes(ragged_batch *rows) {
    ragged_shape *shape = &rows->shape;
    if (!gpu_records_are_dense(shape->tokens, shape->records, shape->longest_record))
        round_records(rows);
    rows->fillers.targets = gpu_row_bucket(shape->targets) - shape->targets;
    for (int64_t i = 0; i < rows->fillers.targets; i++)
        stage_target(rows, -1, 0, 0);
}

static void upload(ragged_batch *rows, device *on) {
    for (int which = IDS; which <= (rows->capacity.prompt_rows || rows->pixels ? PROMPT_PLACES : POSITIONS); which += 2)
        row_order(staged(rows, which), rows->shape.tokens, staged(rows, which + 1));
    if (rows->capacity.for_encoder)
        row_order(staged(rows, TOKEN_TYPES), rows->shape.tokens, staged(rows, TOKEN_TYPES + 1));
    device_write(on, rows->ids.index, rows->staging, arrays_bytes(rows));
}

int64_t ragged_load(ragged_batch *rows, device *on, const data_batch *batch, const batch_targets *targets,
                    batch_place place, int64_t first, int64_t end) {
    /* An image is one token to the batch, and may be many to the model. */
    const int32_t *ids = rows->pixels ? NULL : batch_integers(batch, &input_ids_array);
    const int32_t *types = batch_integers(batch, &token_types_array);
    const int64_t room = rows->capacity.tokens - rows->capacity.filler_tokens;
    rows->shape = rows->fillers = (ragged_shape){0};
    int64_t record = first;
    for (int64_t row = 0; record < end; record++) {
        const int64_t length = rows->pixels ? rows->capacity.record_tokens : batch_record_length(batch, record);
        if (record > first && rows->shape.tokens + rows->capacity.prompt_rows + length > room)
            break;
        if (rows->label_values && record - first == rows->capacity.value_records)
            break;
        while (batch_first_record(batch, row + 1) <= record)
            row++;
        const uint64_t row_key = random_bits(place.step_key, (uint64_t)(place.first_row + row));
        stage_record(rows, ids ? ids + batch_first_token(batch, record) : NULL, length,
                     random_bits(row_key, (uint64_t)(record - batch_first_record(batch, row))));
        if (rows->capacity.for_encoder)
            stage_for_encoder(rows, types ? types + batch_first_token(batch, record) : NULL, length);
        if (rows->pixels)
            mark_class_token(rows, length);
        stage_targets(rows, targets, record, length);
    }
    if (rows->capacity.filler_tokens && rows->shape.targets)
        round_sizes(rows);
    upload(rows, on);
    if (rows->label_values)
        device_write(on, rows->label_values,
                     batch_floats(batch, &label_values_array) + first * rows->capacity.value_width,
                     (record - first) * rows->capacity.value_width * (int64_t)sizeof(float));
    if (rows->pixels)
        device_write(on, rows->pixels, batch_bytes(batch, &pixels_array) + first * image_bytes(rows),
                     (record - first) * image_bytes(rows));
    return record;
}

void ragged_load_image(ragged_batch *rows, device *on, const uint8_t *pixels) {
    rows->shape = (ragged_shape){0};
    stage_record(rows, NULL, rows->capacity.record_tokens, 0);
    mark_class_token(rows, rows->capacity.record_tokens);
    stage_target(rows, 0, 0, 1);
    upload(rows, on);
    device_write(on, rows->pixels, pixels, image_bytes(rows));
}

void ragged_load_text(ragged_batch *rows, device *on, const int32_t *ids, int64_t count) {
    CHECK(count > 0);
    rows->shape = (ragged_shape){0};
    stage_record(rows, ids, count, 0);
    if (rows->capacity.for_encoder)
        stage_for_encoder(rows, NULL, count);
    stage_target(rows, target_row(rows, count - 1, count), 0, 1);
    upload(rows, on);
}

void ragged_load_pieces(ragged_batch *rows, device *on, const text_piece *pieces, int64_t count) {
    rows->shape = (ragged_shape){0};
    for (const text_piece *each = pieces; each < pieces + count; each++) {
        CHECK(each->from < each->to);
        stage_positions(rows, each->ids, each->from, each->to, 0);
        if (each->is_target)
            stage_target(rows, rows->shape.tokens - 1, 0, 1);
    }
    device_write(on, rows->ids.index, rows->staging, arrays_bytes(rows));
}

void ragged_load_outline(ragged_batch *rows, device *on, const int32_t *offsets, int64_t records,
                         const uint32_t *token_keys, int64_t prompt_rows) {
    rows->shape = (ragged_shape){offsets[records], .records = records};
    CHECK(rows->shape.tokens <= rows->capacity.tokens && prompt_rows <= rows->capacity.prompt_rows);
    for (int64_t record = 0; record < records; record++) {
        for (int32_t token = offsets[record], position = 0; token < offsets[record + 1]; token++, position++) {
            staged(rows, POSITIONS)[token] = position;
            staged(rows, PROMPT_PLACES)[token] = position < prompt_rows ? position : -1;
            staged(rows, TOKEN_KEYS)[token] = token_keys ? (int32_t)token_keys[token] : 0;
        }
        staged(rows, OFFSETS)[record + 1] = offsets[record + 1];
        rows->shape.longest_record = MAX(rows->shape.longest_record, offsets[record + 1] - offsets[record]);
    }
    CHECK(rows->shape.longest_record <= rows->capacity.record_tokens);
    upload(rows, on);
}

const int32_t *ragged_ids(const ragged_batch *rows) {
    return staged(rows, IDS);
}

const int32_t *ragged_offsets(const ragged_batch *rows) {
    return staged(rows, OFFSETS);
}

const uint32_t *ragged_token_keys(const ragged_batch *rows) {
    return (const uint32_t *)staged(rows, TOKEN_KEYS);
}

int64_t ragged_visible_pairs(const ragged_batch *rows, const attention_layout *layout) {
    const int64_t window = layout->window;
    const int32_t *starts = staged(rows, OFFSETS);
    int64_t pairs = 0;
    for (int64_t record = 0; record < rows->shape.records - rows->fillers.records; record++) {
        int64_t length = starts[record + 1] - starts[record], ramp = window ? MIN(window, length) : length;
        const int64_t causal = ramp * (ramp + 1) / 2 + (length - ramp) * ramp;
        pairs += layout->bidirectional ? 2 * causal - length : causal;
    }
    return pairs;
}
