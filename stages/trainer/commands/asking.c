#include "asking.h"

#include "base/decoder.h"
#include "formats/run/final_files.h"

#include <sys/stat.h>
#include <unistd.h>

bool asking_open(asking *self, const char *typed, const asking_settings *settings, error *err) {
    if (!inference_open(&self->model, typed, err))
        return false;
    const model_source *found = &self->model.source;
    final_files_mention_edits("gradpipe", typed,
                              *found->adapter_folder.text ? found->adapter_folder.text : found->base.folder.text);
    if (self->model.architecture.input == INPUT_PIXELS)
        return !settings->tokenizer || fail(err, ERR_INPUT, "--tokenizer: %s reads images", typed);
    file_path source = self->model.source.companions;
    if ((settings->tokenizer && !model_locate_tokenizer(settings->tokenizer, &source, err)) ||
        !tokenizer_open_adapted(source.text, settings->tokenizer ? NULL : self->model.source.adapter_folder.text,
                                &self->tokenizer, err))
        return false;
    self->encoder = token_encoder_new(self->tokenizer);
    return true;
}

bool asking_load(asking *self, const asking_settings *settings, int64_t most_ids, bool caching, error *err) {
    device *on;
    return device_open_chosen(settings->device, settings->precision, 0, &on, err) &&
           inference_load(&self->model, on, most_ids, caching, err);
}

bool asking_check_ids(const asking *self, const token_list *ids, error *err) {
    EACH (id, ids)
        if (*id >= self->model.architecture.vocabulary)
            return fail(err, ERR_INPUT, "the prompt has the token id %d, outside the model's vocabulary of %" PRId64,
                        *id, self->model.architecture.vocabulary);
    return true;
}

bool asking_encode(asking *self, const char *text, size_t size, token_list *ids, error *err) {
    if (text_valid_utf8(text, size) < size)
        return fail(err, ERR_INPUT, "the prompt is not valid UTF-8");
    if (tokenizer_begin_id(self->tokenizer) >= 0)
        PUSH(ids, tokenizer_begin_id(self->tokenizer));
    if (!token_encode(self->encoder, text, size, false, ids))
        return token_encoder_refuse(self->encoder, err);
    return asking_check_ids(self, ids, err);
}

bool asking_each_line(bool (*answer)(const char *text, size_t size, error *err), int64_t *count, error *err) {
    char *line = NULL;
    size_t room = 0;
    bool ok = true;
    *count = 0;
    for (ssize_t size; ok && (size = getline(&line, &room, stdin)) >= 0;) {
        const char *text = line + (++*count == 1 ? text_mark_bytes(line, (size_t)size) : 0), *end = line + size;
        while (end > text && (end[-1] == '\n' || end[-1] == '\r'))
            end--;
        ok = answer(text, (size_t)(end - text), err) || wrap(err, "line %" PRId64, *count);
    }
    free(line);
    return ok && (feof(stdin) || fail_errno(err, ERR_INPUT, "reading standard input"));
}

bool asking_refuse_input(const char *instead, error *err) {
    struct stat info;
    return fstat(STDIN_FILENO, &info) != 0 || !S_ISREG(info.st_mode) || info.st_size == 0 ||
           lseek(STDIN_FILENO, 0, SEEK_CUR) != 0 ||
           fail(err, ERR_INPUT, "the file on standard input would be ignored; leave out %s, or add </dev/null",
                instead);
}
