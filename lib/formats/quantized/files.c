#include "formats/quantized/files.h"

#include <math.h>

#include "formats/quantized/nf4.h"

#define STATE_MARK ".quant_state.bitsandbytes__"

enum { PIECE = NF4_SET_GROUPS * NF4_GROUP, SCALE_LEVELS = 256, MOST_STATE_BYTES = 4096 };

struct quantized_form {
    dtype type;
    size_t scales, factors; /* tensors of the store; only nested scales have factors */
    int64_t group, set;     /* the weights that share a scale, and the scales that share a factor, or 0 */
    float offset, scale_levels[SCALE_LEVELS];
};

/* ---- Finding them ---- */

typedef struct {
    tensor_store *store;
    const stored_tensor *weight;
    index_list companions;
    error *err;
} finder;

static const stored_tensor *companion(finder *self, const char *name, const char *type_name, int64_t count) {
    const stored_tensor *found = tensor_store_find(self->store, name);
    const char *file = tensor_store_file(self->store, self->weight);
    if (!found)
        error_set(self->err, ERR_INPUT, "%s has the quantized %s, but the weights lack %s", file, self->weight->name,
                  name);
    else if (!text_equal(found->pieces.items[0].type_name, type_name) || found->elements != count ||
             tensor_stored_bytes(found) != count * (text_equal(type_name, "U8") ? 1 : 4))
        error_set(self->err, ERR_INPUT, "%s: %s must be %" PRId64 " values of type %s", file, name, count, type_name);
    else
        return PUSH(&self->companions, (size_t)(found - tensor_store_at(self->store, 0))), found;
    return NULL;
}

static bool find_index(finder *self, const char *ending, const char *type_name, int64_t count, size_t *out) {
    const stored_tensor *found =
        companion(self, path_format("%s.%s", self->weight->name, ending).text, type_name, count);
    *out = found ? (size_t)(found - tensor_store_at(self->store, 0)) : 0;
    return found;
}

static bool read_table(finder *self, const char *ending, int64_t count, float *out) {
    size_t index;
    return find_index(self, ending, "F32", count, &index) &&
           tensor_store_read(self->store, tensor_store_at(self->store, index), 0, count, out, self->err);
}

static bool refuse(const finder *self, const char *cause) {
    return fail(self->err, ERR_INPUT, "%s: the quantized %s %s", tensor_store_file(self->store, self->weight),
                self->weight->name, cause);
}

static bool find_nested_scales(finder *self, const json_t *state, int64_t groups, quantized_form *form) {
    form->set = json_get_integer(state, "nested_blocksize", 0);
    form->offset = (float)json_number_value(json_object_get(state, "nested_offset"));
    if (form->set < 1 || form->set > 1 << 20 || !json_is_number(json_object_get(state, "nested_offset")))
        return refuse(self, "has no valid nested_blocksize and nested_offset");
    return find_index(self, "absmax", "U8", groups, &form->scales) &&
           find_index(self, "nested_absmax", "F32", divide_up(groups, form->set), &form->factors) &&
           read_table(self, "nested_quant_map", SCALE_LEVELS, form->scale_levels);
}

static bool is_usual_nesting(const quantized_form *form) {
    bool is_usual = form->group == NF4_GROUP && form->set == NF4_SET_GROUPS;
    for (int code = 0; code < SCALE_LEVELS; code++)
        is_usual &= form->scale_levels[code] == nf4_scale_level((uint8_t)code);
    return is_usual;
}

static bool describe_bnb(finder *self, const json_t *state, quantized_form *form) {
    const char *kind = json_get_text(state, "quant_type");
    const json_t *shape = json_object_get(state, "shape");
    const int64_t count = shape_elements(shape), bytes = tensor_stored_bytes(self->weight);
    *form = (quantized_form){text_equal(kind, "nf4") ? DTYPE_NF4_PLAIN : DTYPE_FP4,
                             .group = json_get_integer(state, "blocksize", 0)};
    if (!text_equal(kind, "nf4") && !text_equal(kind, "fp4"))
        return refuse(self, "is neither nf4 nor fp4");
    if (count < 1 || json_array_size(shape) < 2 || bytes < divide_up(count, 2) || bytes > round_up(count, 8) / 2)
        return refuse(self, "does not have the size that its quant_state gives");
    if (form->group < 1 || form->group > 1 << 20 || form->group % NF4_GROUP)
        return refuse(self, "has a blocksize that is no multiple of 64; save it again with the default one");
    float levels[FOUR_BIT_LEVELS];
    if (!read_table(self, "quant_map", FOUR_BIT_LEVELS, levels))
        return false;
    for (int code = 0; code < FOUR_BIT_LEVELS; code++)
        if (!(fabsf(levels[code] - four_bit_levels(form->type)[code]) <= 1e-6F))
            return refuse(self, "has a quant_map that is not its quant_type's");
    if (!json_object_get(state, "nested_blocksize"))
        return find_index(self, "absmax", "F32", divide_up(count, form->group), &form->scales);
    if (!find_nested_scales(self, state, divide_up(count, form->group), form))
        return false;
    if (form->type == DTYPE_NF4_PLAIN && is_usual_nesting(form) && count % NF4_BLOCK == 0)
        form->type = DTYPE_NF4;
    return true;
}

/* Takes over `shape`. */
static bool restate(finder *self, const char *name, json_t *shape, const quantized_form *form) {
    quantized_form *kept = NEW(quantized_form);
    *kept = *form;
    tensor_store_restate(self->store, self->weight, name, shape, kept, self->companions);
    self->companions = (index_list){0};
    return true;
}

static bool add_bnb(finder *self, const stored_tensor *state_tensor) {
    const file_path name =
        path_format("%.*s", (int)(strstr(state_tensor->name, STATE_MARK) - state_tensor->name), state_tensor->name);
    self->weight = tensor_store_find(self->store, name.text);
    if (!self->weight || self->weight->quantized || self->weight->is_companion)
        return fail(self->err, ERR_INPUT, "%s has %s, and no weight that goes with it",
                    tensor_store_file(self->store, state_tensor), state_tensor->name);
    char text[MOST_STATE_BYTES];
    const int64_t size = MIN(tensor_stored_bytes(state_tensor), MOST_STATE_BYTES);
    if (!companion(self, state_tensor->name, "U8", size) ||
        !tensor_store_read_bytes(self->store, state_tensor, 0, size, text, self->err))
        return false;
    json_t *state = json_loadb(text, (size_t)size, 0, NULL);
    quantized_form form;
    const bool ok = (state || refuse(self, "has a quant_state that is not JSON")) && describe_bnb(self, state, &form) &&
                    restate(self, name.text, json_incref(json_object_get(state, "shape")), &form);
    json_decref(state);
    return ok;
}

/* NAME_blocks is [experts, outputs, inputs / 32, 16], and NAME_scales has an exponent for each block. */
static bool add_mxfp4(finder *self, const stored_tensor *blocks) {
    const file_path name = path_format("%.*s", (int)(strlen(blocks->name) - strlen("_blocks")), blocks->name);
    int64_t experts, outputs, across, bytes;
    self->weight = blocks;
    if (json_unpack((json_t *)blocks->shape, "[IIII!]", &experts, &outputs, &across, &bytes) ||
        bytes != FOUR_BIT_RUN_BYTES || !blocks->elements || tensor_stored_bytes(blocks) != blocks->elements)
        return refuse(self, "must be bytes of the shape [experts, outputs, inputs / 32, 16]");
    if (tensor_store_find(self->store, name.text))
        return refuse(self, "is also there as floats");
    const stored_tensor *scales =
        companion(self, path_format("%s_scales", name.text).text, "U8", experts * outputs * across);
    return scales && restate(self, name.text, json_build("[III]", experts, outputs, across * FOUR_BIT_RUN),
                             &(quantized_form){DTYPE_MXFP4, self->companions.items[0], .group = FOUR_BIT_RUN});
}

bool quantized_files_add(tensor_store *store, error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < tensor_store_count(store); i++) {
        const stored_tensor *tensor = tensor_store_at(store, i);
        finder each = {store, .err = err};
        if (strstr(tensor->name, STATE_MARK))
            ok = add_bnb(&each, tensor);
        else if (strstr(tensor->name, ".experts.") && text_ends(tensor->name, "_proj_blocks") && !tensor->quantized)
            ok = add_mxfp4(&each, tensor);
        free(each.companions.items);
    }
    return ok;
}

/* ---- Reading ---- */

/* At most PIECE weights of one tensor, as its files have them. */
typedef struct {
    uint8_t codes[PIECE / 2], scale_codes[PIECE / FOUR_BIT_RUN + 1];
    float scales[PIECE / NF4_GROUP + 1], factors[PIECE / NF4_GROUP + 1];
} raw_piece;

static bool read_raw(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count,
                     raw_piece *out, error *err) {
    const quantized_form *form = tensor->quantized;
    const int64_t low = first / form->group, high = (first + count - 1) / form->group;
    const stored_tensor *scales = tensor_store_at(store, form->scales);
    memset(out->codes, 0, sizeof out->codes);
    if (!tensor_store_read_bytes(store, tensor, first / 2, divide_up(count, 2), out->codes, err))
        return false;
    if (form->type != DTYPE_MXFP4 && !form->set)
        return tensor_store_read_bytes(store, scales, 4 * low, 4 * (high - low + 1), out->scales, err);
    return tensor_store_read_bytes(store, scales, low, high - low + 1, out->scale_codes, err) &&
           (!form->set || tensor_store_read_bytes(store, tensor_store_at(store, form->factors), 4 * (low / form->set),
                                                  4 * (high / form->set - low / form->set + 1), out->factors, err));
}

/* Files have neighbouring weights in one byte: the first in its high nibble, but in MXFP4 in its low one. */
static void reorder_codes(dtype type, const uint8_t *filed, int64_t runs, uint8_t *out) {
    const int shift = type == DTYPE_MXFP4 ? 0 : 4;
    for (int64_t run = 0; run < runs; run++, filed += FOUR_BIT_RUN_BYTES, out += FOUR_BIT_RUN_BYTES) {
        uint8_t codes[FOUR_BIT_RUN];
        for (int64_t i = 0; i < FOUR_BIT_RUN_BYTES; i++)
            codes[2 * i] = filed[i] >> shift & 15, codes[2 * i + 1] = filed[i] >> (4 - shift) & 15;
        four_bit_pack(codes, out);
    }
}

/* The block that starts `at` weights into a piece that starts at `first`. */
static void make_block(const quantized_form *form, const raw_piece *raw, int64_t first, int64_t at, void *out) {
    const int64_t low = first / form->group, group = (first + at) / form->group;
    const float factor = form->set ? raw->factors[group / form->set - low / form->set] : 0;
    reorder_codes(form->type, raw->codes + at / 2, dtype_block_elements(form->type) / FOUR_BIT_RUN, out);
    if (form->type == DTYPE_MXFP4) {
        ((mxfp4_block *)out)->exponent = raw->scale_codes[group - low];
    } else if (form->type == DTYPE_NF4) {
        nf4_block *block = out;
        memcpy(block->scales, raw->scale_codes + (group - low), NF4_GROUPS);
        block->factor = factor, block->offset = form->offset;
    } else {
        ((plain_block *)out)->scale = form->set
                                          ? form->scale_levels[raw->scale_codes[group - low]] * factor + form->offset
                                          : raw->scales[group - low];
    }
}

static const stored_tensor *part_of(const tensor_store *store, const stored_tensor *joined, int64_t index) {
    return joined->parts.count ? tensor_store_at(store, joined->parts.items[index]) : joined;
}

bool tensor_read_blocks(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count, void *out,
                        error *err) {
    const int64_t size = part_of(store, tensor, 0)->elements;
    for (int64_t at = first, now; at < first + count; at += now) {
        const stored_tensor *part = part_of(store, tensor, at / size);
        const dtype type = part->quantized->type;
        raw_piece raw;
        now = MIN(PIECE, MIN(size - at % size, first + count - at));
        if (!read_raw(store, part, at % size, now, &raw, err))
            return false;
        for (int64_t i = 0; i < now; i += dtype_block_elements(type))
            make_block(part->quantized, &raw, at % size, i, dtype_at(type, out, at - first + i));
    }
    return true;
}

bool quantized_files_read(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count,
                          float *out, error *err) {
    const dtype type = tensor->quantized->type;
    for (int64_t at = first, now; at < first + count; at += now) {
        plain_block blocks[PIECE / NF4_GROUP]; /* the widest of the types */
        const int64_t block = dtype_block_elements(type), skipped = at % block, start = at - skipped;
        now = MIN(PIECE - skipped, first + count - at);
        if (!tensor_read_blocks(store, tensor, start, MIN(round_up(skipped + now, block), tensor->elements - start),
                                blocks, err))
            return false;
        dtype_widen_range(type, blocks, skipped, now, out + (at - first));
    }
    return true;
}

bool quantized_files_any(const tensor_store *store) {
    for (size_t i = 0; i < tensor_store_count(store); i++)
        if (tensor_store_at(store, i)->quantized)
            return true;
    return false;
}

bool tensor_is_quantized(const tensor_store *store, const stored_tensor *tensor) {
    bool is_quantized = false;
    for (int64_t i = 0; i < MAX((int64_t)tensor->parts.count, 1); i++)
        is_quantized |= part_of(store, tensor, i)->quantized != NULL;
    return is_quantized;
}

dtype tensor_block_type(const tensor_store *store, const stored_tensor *tensor) {
    const quantized_form *first = part_of(store, tensor, 0)->quantized;
    bool is_uniform = first && !tensor->diagonal_blocks;
    EACH (index, &tensor->parts) {
        const stored_tensor *part = tensor_store_at(store, *index);
        is_uniform = is_uniform && part->quantized && part->quantized->type == first->type &&
                     dtype_is_whole_blocks(first->type, part->elements);
    }
    return is_uniform ? first->type : DTYPE_F32;
}
