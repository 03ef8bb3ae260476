#include "formats/expert_joins.h"

#include "formats/expert_files.h"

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
    tensor_store_join(set->store, expert_name_in_memory(path_format("%s.%s", set->stem.text, name).text).text, shape,
                      parts, is_second_factor ? each : 0);
    return true;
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
        tensor_store_join(store, name.text, json_deep_copy(tensor->shape), parts, 0);
    }
    return true;
}
