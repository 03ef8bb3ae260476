#include "gguf_export.h"

#include "modelfile.h"

typedef struct {
    merged_model from;
    gguf_header header;
    gguf_model described;
    gguf_text text;
    gguf_tensor_list tensors;
    char *modelfile;
} exporter;

static int stem_length(const char *path) {
    return (int)(strlen(path) - strlen(".gguf"));
}

file_path gguf_modelfile_path(const char *out) {
    return path_format("%.*s.Modelfile", stem_length(out), out);
}

/* llama.cpp changes how it tokenizes if the name holds phi3 or phi-3, so it must hold that just when it is right. */
static void put_name(exporter *self, const char *file_name) {
    file_path name = path_format("%.*s", stem_length(file_name), file_name);
    for (char *at; (at = strcasestr(name.text, "phi3")) || (at = strcasestr(name.text, "phi-3"));) {
        const file_path before = name;
        const int length = (int)(at - name.text) + 3;
        name = path_format("%.*s %s", length, before.text, strchr(before.text + length, '3'));
    }
    gguf_put_text(&self->header, "general.type", "model");
    gguf_put_text(&self->header, "general.name",
                  path_format("%s%s", name.text, self->text.strips_as_phi ? " (Phi-3)" : "").text);
}

static bool plan(exporter *self, const char *folder, const char *file_name, gguf_quant quant, quantize_choice base,
                 text_list *notes, error *err) {
    const inference *adapted = &self->from.adapted;
    if (!merged_open(&self->from, folder, base, err) ||
        !gguf_model_describe(&self->described, &adapted->architecture, &self->header, notes, err))
        return false;
    if (adapted->tuning.classes)
        return fail(err, ERR_INPUT, "%s is a classifier, and only a model that generates text can be a GGUF file",
                    folder);
    const int64_t tokens = model_outputs(adapted->model);
    if (!gguf_text_describe(&self->text, &adapted->source, tokens, &self->header, notes, err))
        return false;
    if (*frozen_base_describe(&adapted->source).text || adapted->source.adapter.base_is_nf4)
        PUSH(notes, text_copy(merged_describe_base(&self->from).text));
    put_name(self, file_name);
    self->modelfile = modelfile_text(&self->text, file_name, notes);
    return gguf_tensors_plan(&self->described, &self->from, tokens, quant, &self->tensors, err);
}

/* The Modelfile of an export that was killed, or whose GGUF file was removed, may stay if it is the same. */
static bool check_modelfile(const exporter *self, const char *path, error *err) {
    buffer found = {0};
    const bool is_same = file_check_regular(path, err) && file_read(path, &found, err) &&
                         found.count == strlen(self->modelfile) && text_equal(found.items, self->modelfile);
    free(found.items);
    return is_same || new_file_check_vacant(path, err);
}

static bool write_files(const exporter *self, const char *out, error *err) {
    const file_path modelfile = gguf_modelfile_path(out);
    if (!check_modelfile(self, modelfile.text, err))
        return false;
    buffer header = gguf_header_bytes(&self->header);
    new_file file;
    bool ok = new_file_open(&file, out, (int64_t)header.count + self->header.data_bytes, err) &&
              new_file_append(&file, header.items, header.count, err);
    free(header.items);
    EACH (planned, &self->tensors)
        ok = ok && gguf_tensor_write(planned, &self->from, &file, err);
    ok = ok && check_modelfile(self, modelfile.text, err) &&
         (path_exists(modelfile.text) ||
          file_replace(modelfile.text, self->modelfile, strlen(self->modelfile), true, err)) &&
         new_file_publish(&file, err);
    new_file_close(&file);
    return ok;
}

bool gguf_export(const char *folder, const char *out, gguf_quant quant, quantize_choice base, text_list *notes,
                 error *err) {
    exporter self = {0};
    const bool ok = new_file_check_vacant(out, err) && modelfile_check_name(path_name(out), err) &&
                    plan(&self, folder, path_name(out), quant, base, notes, err) && write_files(&self, out, err);
    free(self.modelfile);
    free(self.tensors.items);
    gguf_text_free(&self.text);
    gguf_model_free(&self.described);
    gguf_header_free(&self.header);
    merged_close(&self.from);
    return ok;
}
