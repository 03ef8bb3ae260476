#include "formats/published/expert_joins.h"

#include "formats/published/expert_files.h"

#define FIRST_EXPERT ".experts.0."

/* A layer's experts, whose tensors are named stem.N.projection.ending. */
typedef struct {
    tensor_store *store;
    file_path stem;
    const char *ending;
} expert_set;

static file_path part_name(const expert_set *set, size_t expert, const char *projection) {
    return path_format("%s.%zu.%s.%s", set->stem.text, expert, projection, set->ending);
}

static const stored_tensor *find_part(const expert_set *set, size_t expert, const char *projection) {
    return tensor_store_find(set->store, part_name(set, expert, projection).text);
}

/* Lists the tensors of one or two `projections`, expert after expert. */
static bool find_parts(const expert_set *set, const char *const *projections, size_t count, index_list *parts,
                       error *err) {
    const stored_tensor *first = find_part(set, 0, projections[0]);
    for (size_t expert = 0; find_part(set, expert, projections[0]) || find_part(set, expert, projections[count - 1]) ||
                            find_part(set, expert + 1, projections[0]);
         expert++) {
        for (size_t i = 0; i < count; i++) {
            const stored_tensor *part = find_part(set, expert, projections[i]);
            if (!part)
                return fail(err, ERR_INPUT, "%s has %s, but the weights lack %s", tensor_store_file(set->store, first),
                            first->name, part_name(set, expert, projections[i]).text);
            if (!json_equal(part->shape, first->shape))
                return fail(err, ERR_INPUT, "%s: %s has another shape than %s", tensor_store_file(set->store, part),
                            part->name, first->name);
            PUSH(parts, (size_t)(part - tensor_store_at(set->store, 0)));
        }
    }
    return true;
}

/* Takes over `shape` and `parts`. */
static bool add_joined(tensor_store *store, const char *name, json_t *shape, index_list parts, int64_t diagonal_blocks,
                       error *err) {
    CHECK(parts.items);
    const stored_tensor *first = tensor_store_at(store, parts.items[0]);
    if (!tensor_store_find(store, name)) {
        tensor_store_join(store, name, shape, parts, diagonal_blocks);
        return true;
    }
    json_decref(shape);
    free(parts.items);
    return fail(err, ERR_INPUT, "%s: the weights hold %s twice, the second time as %s", tensor_store_file(store, first),
                name, first->name);
}

/* `name` follows the stem. */
static bool join(const expert_set *set, const char *const *projections, size_t count, const char *name, error *err) {
    const stored_tensor *first = find_part(set, 0, projections[0]);
    if (!first || json_array_size(first->shape) != 2 || !first->elements)
        return true;
    index_list parts = {0};
    if (!find_parts(set, projections, count, &parts, err)) {
        free(parts.items);
        return false;
    }
    const int64_t rows = json_integer_value(json_array_get(first->shape, 0)), columns = first->elements / rows;
    const int64_t each = (int64_t)count, all = (int64_t)parts.count;
    const bool is_second_factor = text_starts(set->ending, "lora_B");
    json_t *shape = is_second_factor                     ? json_build("[II]", each * rows, all * columns)
                    : text_starts(set->ending, "lora_A") ? json_build("[II]", all * rows, columns)
                                                         : json_build("[III]", all / each, each * rows, columns);
    return add_joined(set->store, expert_name_in_memory(path_format("%s.%s", set->stem.text, name).text).text, shape,
                      parts, is_second_factor ? each : 0, err);
}

/* peft wraps the experts once for each tensor that has LoRA, so gate_up_proj's wrapper lies within down_proj's. */
static bool join_layer(const expert_set *set, const expert_projections *of, error *err) {
    const bool is_lora = text_starts(set->ending, "lora_");
    const file_path inner = path_format("%s%s", find_part(set, 0, of->down) ? "base_layer." : "", set->ending);
    return join(set, (const char *[]){of->gate, of->up}, 2, is_lora ? inner.text : EXPERTS_GATE_UP, err) &&
           join(set, &of->down, 1, is_lora ? set->ending : EXPERTS_DOWN, err);
}

/* A layer is joined when its first expert's gate is met, or that expert's last projection if it has no gate. */
static bool join_if_first(tensor_store *store, const char *name, error *err) {
    static const char *const endings[] = {"weight", "lora_A.weight", "lora_B.weight"};
    const char *first = strstr(name, FIRST_EXPERT);
    for (size_t i = 0; first && i < COUNT(endings); i++) {
        const expert_set set = {store, path_format("%.*s.experts", (int)(first - name), name), endings[i]};
        for (const expert_projections *of = expert_spellings; of->gate; of++)
            if (text_equal(name, part_name(&set, 0, find_part(&set, 0, of->gate) ? of->gate : of->down).text))
                return join_layer(&set, of, err);
    }
    return true;
}

bool expert_joins_add(tensor_store *store, error *err) {
    for (size_t i = 0; i < tensor_store_count(store); i++)
        if (!join_if_first(store, tensor_store_at(store, i)->name, err))
            return false;
    for (size_t i = 0; i < tensor_store_count(store); i++) {
        const stored_tensor *tensor = tensor_store_at(store, i);
        if (strstr(tensor->name, ".experts.")) /* Mixtral's name for them on disk is Granite's in memory */
            continue;
        const file_path name = expert_name_in_memory(tensor->name);
        if (text_equal(name.text, tensor->name))
            continue;
        index_list parts = {0};
        PUSH(&parts, i);
        if (!add_joined(store, name.text, json_deep_copy(tensor->shape), parts, 0, err))
            return false;
    }
    return true;
}

/* ---- Reading ---- */

static const stored_tensor *part_of(const tensor_store *store, const stored_tensor *joined, int64_t index) {
    return tensor_store_at(store, joined->parts.items[index]);
}

static bool read_end_to_end(const tensor_store *store, const stored_tensor *joined, int64_t first, int64_t count,
                            float *out, error *err) {
    const int64_t size = part_of(store, joined, 0)->elements;
    for (int64_t at = first, now; at < first + count; at += now) {
        now = MIN(size - at % size, first + count - at);
        if (!tensor_store_read(store, part_of(store, joined, at / size), at % size, now, out + (at - first), err))
            return false;
    }
    return true;
}

static bool read_diagonals(const tensor_store *store, const stored_tensor *joined, int64_t first, int64_t count,
                           float *out, error *err) {
    const int64_t parts = (int64_t)joined->parts.count, blocks = joined->diagonal_blocks, matrices = parts / blocks;
    const json_t *shape = part_of(store, joined, 0)->shape;
    const int64_t rows = json_integer_value(json_array_get(shape, 0)),
                  columns = json_integer_value(json_array_get(shape, 1)), width = parts * columns;
    const int64_t first_row = first / width, end_row = divide_up(first + count, width);
    float *values = NEW_ARRAY(float, (end_row - first_row) * columns);
    memset(out, 0, (size_t)count * sizeof *out);
    bool ok = true;
    for (int64_t part = 0; ok && part < parts; part++) {
        const int64_t block = part % blocks, from = MAX(first_row, block * rows), to = MIN(end_row, (block + 1) * rows);
        ok = from >= to || tensor_store_read(store, part_of(store, joined, part), (from - block * rows) * columns,
                                             (to - from) * columns, values, err);
        for (int64_t i = 0; i < (to - from) * columns; i++) {
            const int64_t at =
                (from + i / columns) * width + (block * columns + i % columns) * matrices + part / blocks;
            if (at >= first && at < first + count)
                out[at - first] = values[i];
        }
    }
    free(values);
    return ok;
}

bool expert_joins_read(const tensor_store *store, const stored_tensor *joined, int64_t first, int64_t count, float *out,
                       error *err) {
    if (count)
        return (joined->diagonal_blocks ? read_diagonals : read_end_to_end)(store, joined, first, count, out, err);
    EACH (part, &joined->parts) /* reading nothing still checks the types */
        if (!tensor_store_read(store, tensor_store_at(store, *part), 0, 0, out, err))
            return false;
    return true;
}
