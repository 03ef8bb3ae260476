#include "formats/published/expert_files.h"

#include "base/text.h"

enum { QWEN, MIXTRAL };

const expert_projections expert_spellings[] = {
    [QWEN] = {"gate_proj", "up_proj", "down_proj"}, [MIXTRAL] = {"w1", "w3", "w2"}, {0}};

static const struct {
    const char *model_type, *in_memory, *published;
} renamings[] = {
    {"granitemoe", ".block_sparse_moe.experts." EXPERTS_GATE_UP, ".block_sparse_moe.input_linear.weight"},
    {"granitemoe", ".block_sparse_moe.experts." EXPERTS_DOWN, ".block_sparse_moe.output_linear.weight"},
    {"granitemoe", ".block_sparse_moe.router.weight", ".block_sparse_moe.router.layer.weight"},
    {"mixtral", ".mlp.gate.", ".block_sparse_moe.gate."},
    {"mixtral", ".mlp.experts.", ".block_sparse_moe.experts."},
};

const expert_projections *expert_projections_of(const char *model_type) {
    return text_equal(model_type, "qwen3_moe") ? &expert_spellings[QWEN]
           : text_equal(model_type, "mixtral") ? &expert_spellings[MIXTRAL]
                                               : NULL;
}

static bool replace(file_path *name, const char *old, const char *new) {
    const char *at = strstr(name->text, old);
    if (at)
        *name = path_format("%.*s%s%s", (int)(at - name->text), name->text, new, at + strlen(old));
    return at != NULL;
}

file_path expert_name_in_memory(const char *name) {
    file_path renamed = path_format("%s", name);
    for (size_t i = 0; i < COUNT(renamings); i++)
        if (replace(&renamed, renamings[i].published, renamings[i].in_memory))
            break;
    return renamed;
}

/* Lists each expert's share of a tensor with one or two `projections`. */
static void list_apart(const char *name, const json_t *shape, const char *const *projections, int count, json_t *out) {
    const int stem = (int)(strrchr(name, '.') - name);
    const json_int_t rows = json_integer_value(json_array_get(shape, 1)) / count;
    for (json_int_t expert = 0; expert < json_integer_value(json_array_get(shape, 0)); expert++)
        for (int i = 0; i < count; i++)
            json_array_append_new(out,
                                  json_build("{so s[IO]}", "name",
                                             json_sprintf("%.*s.%lld.%s.weight", stem, name, expert, projections[i]),
                                             "shape", rows, json_array_get(shape, 2)));
}

void expert_list_as_published(const char *model_type, json_t *tensors) {
    const expert_projections *apart = expert_projections_of(model_type);
    json_t *published = json_array(), *entry;
    size_t index;
    json_array_foreach (tensors, index, entry) {
        file_path name = path_format("%s", json_get_text(entry, "name"));
        for (size_t i = 0; i < COUNT(renamings); i++)
            if (text_equal(model_type, renamings[i].model_type) &&
                replace(&name, renamings[i].in_memory, renamings[i].published))
                json_object_set_new(entry, "name", json_text(name.text));
        const json_t *shape = json_object_get(entry, "shape");
        const bool has_slabs = apart && json_array_size(shape) == 3 &&
                               json_integer_value(json_array_get(shape, 1)) > 0 &&
                               json_integer_value(json_array_get(shape, 2)) > 0;
        if (has_slabs && text_ends(name.text, ".experts." EXPERTS_GATE_UP) &&
            json_integer_value(json_array_get(shape, 1)) % 2 == 0)
            list_apart(name.text, shape, (const char *[]){apart->gate, apart->up}, 2, published);
        else if (has_slabs && text_ends(name.text, ".experts." EXPERTS_DOWN))
            list_apart(name.text, shape, &apart->down, 1, published);
        else
            json_array_append(published, entry);
    }
    json_array_clear(tensors);
    json_array_extend(tensors, published);
    json_decref(published);
}
