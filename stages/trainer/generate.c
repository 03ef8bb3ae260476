#include "generate.h"

#include <math.h>
#include <stdio.h>

#include "base/random.h"
#include "engine.h"
#include "formats/model_folder.h"
#include "text/tokenizer.h"

typedef struct {
    const char *prompt, *tokenizer;
    int64_t tokens, top_k, seed;
    double temperature;
} generate_settings;

#define AT(field) OPTION_AT(generate_settings, field)
static const option options[] = {
    {"prompt", AT(prompt), .help = "The text to continue."},
    {"tokens", AT(tokens), .fallback = "100", .min = 1, .help = "The most tokens to add; end-of-text stops it sooner."},
    {"temperature", AT(temperature), .fallback = "0.8", .help = "0 always takes the likeliest token."},
    {"top-k", AT(top_k), .fallback = "50", .min = 1, .word = "all",
     .help = "Draws among this many of the likeliest tokens."},
    {"seed", AT(seed), .fallback = "0", .help = "The same seed gives the same sample."},
    {"tokenizer", AT(tokenizer), .help = "A folder, a tokenizer.json or bytes, if not the model's own."},
    {0},
};

typedef struct {
    generate_settings settings;
    model_config config;
    tokenizer *tokenizer;
    engine *engine;
    token_list ids, stop_ids;
    size_t printed_bytes;
} generator;

typedef struct {
    float logit;
    int32_t id;
} candidate;

static int likeliest_first(const void *a, const void *b) {
    const candidate *x = a, *y = b;
    return x->logit != y->logit ? (x->logit < y->logit) - (x->logit > y->logit) : x->id - y->id;
}

static int32_t sample(const generate_settings *settings, const float *logits, int32_t count, uint64_t draw) {
    candidate *ranked = NEW_ARRAY(candidate, count);
    for (int32_t id = 0; id < count; id++)
        ranked[id] = (candidate){isnan(logits[id]) ? -INFINITY : logits[id], id};
    qsort(ranked, (size_t)count, sizeof *ranked, likeliest_first);
    int64_t kept = settings->temperature == 0        ? 1
                   : settings->top_k == OPTION_UNSET ? count
                                                     : MIN(settings->top_k, count);
    /* The greatest of the logits, each with Gumbel noise added, is a draw from their softmax. */
    uint64_t key = random_bits(random_key(settings->seed, "generate"), draw);
    candidate chosen = {-INFINITY, ranked[0].id};
    for (const candidate *each = ranked; each < ranked + kept; each++) {
        float noisy = each->logit - (float)(settings->temperature * log(-log(random_uniform(key, (uint64_t)each->id))));
        if (noisy > chosen.logit)
            chosen = (candidate){noisy, each->id};
    }
    free(ranked);
    return chosen.id;
}

/* Prints what is new. The last few bytes are held back while they may be the start of a character. */
static void print_new_text(generator *self, size_t first_id, bool last) {
    buffer text = {0};
    buffer_append(&text, "", 0);
    tokenizer_decode(self->tokenizer, self->ids.items + first_id, self->ids.count - first_id, &text);
    const char *fresh = text.items + self->printed_bytes;
    size_t size = text.count - self->printed_bytes, valid = text_valid_utf8(fresh, size);
    if (!last && size - valid < 4)
        size = valid;
    char *shown = text_printable(fresh, size, true);
    printf("%s%s", shown, last ? "\n" : "");
    fflush(stdout);
    self->printed_bytes += size;
    free(shown);
    free(text.items);
}

static void read_stop_ids(generator *self, const char *folder) {
    json_t *settings, *each;
    error ignored;
    size_t index;
    PUSH(&self->stop_ids, tokenizer_end_id(self->tokenizer));
    if (!json_read_file(path_join(folder, "generation_config.json").text, &settings, &ignored))
        return;
    PUSH(&self->stop_ids, (int32_t)json_get_integer(settings, "eos_token_id", -1));
    json_array_foreach (json_object_get(settings, "eos_token_id"), index, each)
        PUSH(&self->stop_ids, (int32_t)json_integer_value(each));
    json_decref(settings);
}

/* *first_shown is where the prompt's own ids start, after the one that opens a text. */
static bool encode_prompt(generator *self, size_t *first_shown, error *err) {
    const char *prompt = self->settings.prompt ? self->settings.prompt : "";
    if (text_valid_utf8(prompt, strlen(prompt)) < strlen(prompt))
        return fail(err, ERR_INPUT, "the prompt is not valid UTF-8");
    int32_t opener = tokenizer_begin_id(self->tokenizer);
    if (opener < 0 && !*prompt)
        opener = tokenizer_end_id(self->tokenizer);
    if (opener >= 0)
        PUSH(&self->ids, opener);
    *first_shown = self->ids.count;
    token_encoder *encoder = token_encoder_new(self->tokenizer);
    token_encode(encoder, prompt, strlen(prompt), false, &self->ids);
    token_encoder_free(encoder);
    EACH (id, &self->ids)
        if (*id >= self->config.vocabulary)
            return fail(err, ERR_INPUT, "the prompt has the token id %d, outside the model's vocabulary of %" PRId64,
                        *id, self->config.vocabulary);
    return self->ids.count > 0 || fail(err, ERR_INPUT, "this tokenizer has no token to start from; give a --prompt");
}

static bool load(generator *self, const char *typed, size_t *first_shown, error *err) {
    model_location location;
    device *on;
    if (!model_locate_config(typed, &location, err) ||
        !model_config_read(location.config_path.text, &self->config, err) ||
        (!location.has_weights && !model_locate(typed, &location, err)))
        return false;
    if (!location.has_weights)
        return fail(err, ERR_INPUT, "%s has no weights; name a model's folder or a run", typed);
    file_path source = location.folder;
    if (self->settings.tokenizer && !model_locate_tokenizer(self->settings.tokenizer, &source, err))
        return false;
    if (!tokenizer_open(source.text, &self->tokenizer, err) || !encode_prompt(self, first_shown, err) ||
        !device_open("auto", device_host_cores(), &on, err))
        return false;
    read_stop_ids(self, location.folder.text);
    int64_t context = MIN(self->config.max_positions, (int64_t)self->ids.count + self->settings.tokens);
    self->engine = engine_new(&self->config, on, (engine_capacity){context, context});
    self->engine->rows.logits = device_take(on, self->config.vocabulary * (int64_t)sizeof(float));
    return model_folder_verify(location.folder.text, err) && model_load(self->engine->model, location.folder.text, err);
}

/* Runs the whole context again, or as much of its end as the model takes. */
static int32_t next_token(generator *self, float *logits, uint64_t draw) {
    engine *e = self->engine;
    int64_t context = MIN((int64_t)self->ids.count, e->rows.record_capacity);
    ragged_load_prompt(&e->rows, e->device, self->ids.items + self->ids.count - context, context);
    span_forward(&e->model->blocks, &e->tape, &e->rows);
    device_read(e->device, logits, e->rows.logits, self->config.vocabulary * (int64_t)sizeof(float));
    return sample(&self->settings, logits, (int32_t)MIN(self->config.vocabulary, tokenizer_size(self->tokenizer)),
                  draw);
}

static bool stops(const generator *self, int32_t id) {
    EACH (stop, &self->stop_ids)
        if (*stop == id)
            return true;
    return false;
}

int generate_main(int argc, char **argv) {
    static generator self;
    text_list words = options_command(argc, argv, "MODEL_OR_RUN", "Prints the prompt and a sampled continuation.",
                                      options, &self.settings);
    size_t first_shown;
    error err;
    bool loaded = load(&self, words.items[0], &first_shown, &err);
    text_list_free(&words);
    if (!loaded)
        return error_print("gradpipe generate", &err);
    float *logits = NEW_ARRAY(float, self.config.vocabulary);
    for (int64_t draw = 0; draw < self.settings.tokens; draw++) {
        print_new_text(&self, first_shown, false);
        int32_t id = next_token(&self, logits, (uint64_t)draw);
        if (stops(&self, id))
            break;
        PUSH(&self.ids, id);
    }
    print_new_text(&self, first_shown, true);
    free(logits);
    return 0;
}
