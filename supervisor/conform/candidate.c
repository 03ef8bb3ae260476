#include "candidate.h"

#include "supervisor/manifest/description.h"

/* The option of `stage` that SECTION.KEY=VALUE sets, or NULL. */
static const json_t *option_set_by(const char *setting, const char *stage, const json_t *description) {
    const file_path key = path_format("%.*s", (int)strcspn(setting, "="), setting);
    if (text_starts(key.text, "run."))
        return description_option(description, key.text);
    return text_starts(key.text, path_format("%s.", stage).text)
               ? description_option(description, key.text + strlen(stage) + 1)
               : NULL;
}

static bool is_taken(const candidate *of, bool is_shipped, const char *setting) {
    const char *stage;
    json_t *description;
    json_object_foreach (of->shipped, stage, description)
        if ((is_shipped || !text_equal(stage, of->name)) && option_set_by(setting, stage, description))
            return true;
    return !is_shipped && option_set_by(setting, of->name, of->description);
}

/* Each counts only where some stage declares it. */
static text_list usual_settings(const candidate *of, int64_t replicas) {
    static const char *const fixed[] = {"run.device=cpu",    "loader.data=share:text/stories.txt",
                                        "loader.split=99/1", "loader.batch=6",
                                        "loader.seq_len=32", "trainer.lr=0.003",
                                        "trainer.threads=1", "trainer.eval_every=10"};
    text_list settings = {0};
    for (size_t i = 0; i < COUNT(fixed); i++)
        PUSH(&settings, text_copy(fixed[i]));
    PUSH(&settings, text_format("run.model=%s/model/final", of->bench.folder.text));
    PUSH(&settings, text_format("run.steps=%d", CONFORM_STEPS));
    PUSH(&settings, text_format("loader.cache=%s/cache", of->bench.folder.text));
    PUSH(&settings, text_format("trainer.replicas=%" PRId64, replicas));
    PUSH(&settings, text_format("checkpointer.every=%d", CONFORM_SAVE_EVERY));
    return settings;
}

static bool is_displaced(const candidate *of, const char *setting) {
    size_t key_size = strcspn(setting, "=") + 1;
    EACH (override, &of->overrides)
        if (strncmp(*override, setting, key_size) == 0 ||
            (text_starts(*override, "loader.source=") && text_starts(setting, "loader.data=")) ||
            ((text_starts(*override, "loader.source=") || text_starts(*override, "loader.valid=")) &&
             text_starts(setting, "loader.split=")))
            return true;
    return false;
}

text_list candidate_settings(const candidate *self, bool is_shipped, int64_t replicas) {
    text_list usual = usual_settings(self, replicas), settings = {0};
    /* Our `split` cuts from `data`. A loader that has no `data` means something else by the word. */
    const bool holds_out = is_taken(self, is_shipped, "loader.data=") && is_taken(self, is_shipped, "loader.split=") &&
                           !is_displaced(self, "loader.split=");
    EACH (setting, &usual)
        if (is_taken(self, is_shipped, *setting) && !is_displaced(self, *setting) &&
            (holds_out || !(text_starts(*setting, "loader.split=") || text_starts(*setting, "trainer.eval_every="))))
            PUSH(&settings, text_copy(*setting));
    EACH (override, &self->overrides)
        if (!is_shipped || is_taken(self, true, *override))
            PUSH(&settings, text_copy(*override));
    text_list_free(&usual);
    return settings;
}

text_list candidate_flags(const candidate *self) {
    text_list settings = candidate_settings(self, false, self->replicas), flags = {0};
    EACH (setting, &settings) {
        const json_t *option = option_set_by(*setting, self->name, self->description);
        const char *value = strchr(*setting, '=');
        if (option && value[1])
            PUSH(&flags, text_format("--%s%s", json_get_text(option, "name"), value));
    }
    text_list_free(&settings);
    return flags;
}

file_path candidate_write_file(const candidate *self, const char *name, const char *text) {
    file_path path = path_join(self->bench.folder.text, name);
    error err;
    if (!file_replace(path.text, text, strlen(text), false, &err))
        die("gradpipe conform: %s", err.text);
    return path;
}

static bool describe_shipped(candidate *self, error *err) {
    static const char *const stages[] = {"loader", "trainer", "averager", "checkpointer", "logger"};
    self->shipped = json_object();
    for (size_t i = 0; i < COUNT(stages); i++) {
        const file_path program = path_format("gradpipe-%s", stages[i]);
        child asked = child_start(&self->bench, stages[i], program.text, (const char *[]){"--describe", NULL});
        if (!child_wait(&self->bench, &asked, err) ||
            json_object_set_new(self->shipped, stages[i], child_answer(&asked)) != 0)
            return fail(err, ERR_SYSTEM, "%s --describe %s", program.text, child_describe_end(&asked).text);
    }
    return true;
}

/* One step from random weights gives a folder with a tokenizer, which is what a loader of any kind can work with. */
bool candidate_prepare(candidate *self, error *err) {
    const file_path config = candidate_write_file(
        self, "config.json",
        "{\"model_type\": \"llama\", \"vocab_size\": 257, \"hidden_size\": 16, \"intermediate_size\": 32, "
        "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"max_position_embeddings\": 512}");
    const file_path manifest = candidate_write_file(self, "model.pipe",
                                                    "[run]\nsteps = 1\ndevice = cpu\n[loader]\ndata = "
                                                    "synthetic\nseq_len = 8\n[checkpointer]\nevery = never\n");
    const file_path model = path_format("run.model=%s", config.text),
                    folder = path_format("run.dir=%s/model", self->bench.folder.text);
    child making =
        child_start(&self->bench, "model", GRADPIPE_COMMAND,
                    (const char *[]){"run", manifest.text, model.text, "run.tokenizer=bytes", folder.text, NULL});
    return child_wait(&self->bench, &making, err) &&
           (child_exited_with(&making, 0) ||
            fail(err, ERR_SYSTEM, "making a model: the run %s", child_describe_end(&making).text)) &&
           describe_shipped(self, err);
}
