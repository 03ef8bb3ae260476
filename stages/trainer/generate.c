#include "generate.h"

#include <math.h>
#include <stdio.h>
#include <time.h>

#include "asking.h"
#include "base/random.h"
#include "text/chat.h"

typedef struct {
    const char *prompt, *chat, *system;
    int64_t tokens, top_k, seed;
    double temperature;
    bool json;
    asking_settings asking;
} generate_settings;

#define AT(field) OPTION_AT(generate_settings, field)
static const option options[] = {
    {"prompt", AT(prompt), .help = "The text to continue."},
    {"chat", AT(chat),
     .help = "Instead, what a user says. It goes through the chat template, and the answer is printed."},
    {"system", AT(system), .help = "With --chat, the system's message."},
    {"tokens", AT(tokens), .min = 1, .max = 1 << 24,
     .help = "The most tokens to add: 100, or with --chat 512, unless set. The end of a text or turn stops it sooner."},
    {"temperature", AT(temperature), .fallback = "0.8", .help = "0 always takes the likeliest token."},
    {"top-k", AT(top_k), .fallback = "50", .min = 1, .word = "all",
     .help = "Draws among this many of the likeliest tokens."},
    {"seed", AT(seed), .fallback = "0", .help = "The same seed gives the same sample."},
    {"json", AT(json), .fallback = "false",
     .help = "Print one JSON object: the new text and ids, and whether the model stopped by itself."},
    ASKING_OPTIONS(generate_settings),
    {0},
};

typedef struct {
    generate_settings settings;
    asking asked;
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
    tokenizer_decode(self->asked.tokenizer, self->ids.items + first_id, self->ids.count - first_id, &text);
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

static void add_stop_ids(generator *self, const json_t *settings) {
    json_t *each;
    size_t index;
    PUSH(&self->stop_ids, (int32_t)json_get_integer(settings, "eos_token_id", -1));
    json_array_foreach (json_object_get(settings, "eos_token_id"), index, each)
        PUSH(&self->stop_ids, (int32_t)json_integer_value(each));
}

/* From the first that has generation settings: an adapter's folder, the base's, or else the config. */
static void read_stop_ids(generator *self) {
    const model_source *source = &self->asked.model.source;
    const char *const folders[] = {source->adapter_folder.text, source->base.folder.text};
    PUSH(&self->stop_ids, tokenizer_end_id(self->asked.tokenizer));
    for (size_t i = 0; i < COUNT(folders); i++) {
        json_t *settings;
        error ignored;
        if (*folders[i] && json_read_file(path_join(folders[i], "generation_config.json").text, &settings, &ignored)) {
            add_stop_ids(self, settings);
            json_decref(settings);
            return;
        }
    }
    add_stop_ids(self, self->asked.model.config.json);
}

static bool encode_chat(generator *self, error *err) {
    const generate_settings *settings = &self->settings;
    const char *const turns[][2] = {{"system", settings->system}, {"user", settings->chat}};
    json_t *messages = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT(turns); i++)
        if (turns[i][1] &&
            json_array_append_new(messages, json_pack("{ss ss}", "role", turns[i][0], "content", turns[i][1])) != 0)
            ok = fail(err, ERR_INPUT, "the %s's message is not valid UTF-8", turns[i][0]);
    chat_template *chat = NULL;
    ok = ok && chat_open(self->asked.tokenizer, &chat, err) &&
         chat_encode_prompt(chat, self->asked.encoder, messages, NULL, time(NULL), &self->ids, err);
    if (ok)
        PUSH(&self->stop_ids, chat_end_id(chat));
    chat_free(chat);
    json_decref(messages);
    return ok && asking_check_ids(&self->asked, &self->ids, err);
}

/* *first_shown is where what is printed starts: after the id that opens a text, or after the whole chat. */
static bool encode_prompt(generator *self, size_t *first_shown, error *err) {
    const generate_settings *settings = &self->settings;
    const tokenizer *tokens = self->asked.tokenizer;
    const char *prompt = settings->prompt ? settings->prompt : "";
    if (!(settings->chat ? encode_chat(self, err)
                         : asking_encode(&self->asked, prompt, strlen(prompt), &self->ids, err)))
        return false;
    *first_shown = settings->chat ? self->ids.count : tokenizer_begin_id(tokens) >= 0 || !self->ids.count;
    if (!self->ids.count && tokenizer_end_id(tokens) >= 0)
        PUSH(&self->ids, tokenizer_end_id(tokens));
    return (self->ids.count > 0 ||
            fail(err, ERR_INPUT, "this tokenizer has no token to start from; give a --prompt")) &&
           asking_check_ids(&self->asked, &self->ids, err);
}

static bool load(generator *self, const char *typed, size_t *first_shown, error *err) {
    generate_settings *settings = &self->settings;
    if (settings->chat ? settings->prompt != NULL : settings->system != NULL)
        return fail(err, ERR_INPUT, settings->chat ? "give --prompt or --chat, not both" : "--system needs --chat");
    if (settings->tokens == OPTION_UNSET)
        settings->tokens = settings->chat ? 512 : 100;
    if (!asking_open(&self->asked, typed, &settings->asking, err))
        return false;
    if (self->asked.model.config.images)
        return fail(err, ERR_INPUT, "%s reads images and cannot generate; `gradpipe predict` asks it", typed);
    if (self->asked.model.config.classes)
        return fail(err, ERR_INPUT, "%s is a classifier; `gradpipe predict` asks it", typed);
    if (!encode_prompt(self, first_shown, err))
        return false;
    read_stop_ids(self);
    int64_t context = MIN(inference_context(&self->asked.model), (int64_t)self->ids.count + settings->tokens);
    return asking_load(&self->asked, &settings->asking, context, true, err);
}

/* Past the model's limit the positions shift with each token, so the end of the text is run again. */
static int32_t next_token(generator *self, uint64_t draw) {
    inference *asked = &self->asked.model;
    const int64_t count = (int64_t)self->ids.count, context = MIN(count, inference_context(asked));
    const float *logits = inference_logits(asked, self->ids.items + count - context, context,
                                           draw > 0 && context == count ? count - 1 : 0);
    return sample(&self->settings, logits,
                  (int32_t)MIN(asked->config.vocabulary, tokenizer_size(self->asked.tokenizer)), draw);
}

static bool stops(const generator *self, int32_t id) {
    EACH (stop, &self->stop_ids)
        if (*stop == id)
            return true;
    return false;
}

static void print_json(const generator *self, size_t first_new, bool stopped) {
    buffer text = {0};
    json_t *ids = json_array();
    buffer_append(&text, "", 0);
    tokenizer_decode(self->asked.tokenizer, self->ids.items + first_new, self->ids.count - first_new, &text);
    for (size_t i = first_new; i < self->ids.count; i++)
        json_array_append_new(ids, json_integer(self->ids.items[i]));
    json_t *whole = json_stringn(text.items, text.count); /* keeps a NUL, but takes only UTF-8 */
    json_t *answer =
        json_build("{so so sb}", "text", whole ? whole : json_text(text.items), "ids", ids, "stopped", stopped);
    json_print(answer);
    json_decref(answer);
    free(text.items);
}

int generate_main(int argc, char **argv) {
    static generator self;
    text_list words = options_command(argc, argv, "MODEL_OR_RUN",
                                      "Prints the prompt and a sampled continuation, or the answer in a chat.", options,
                                      &self.settings);
    size_t first_shown;
    error err;
    bool loaded = load(&self, words.items[0], &first_shown, &err);
    text_list_free(&words);
    if (!loaded)
        return error_print("gradpipe generate", &err);
    const size_t first_new = self.ids.count;
    bool stopped = false;
    for (int64_t draw = 0; draw < self.settings.tokens && !stopped; draw++) {
        if (!self.settings.json)
            print_new_text(&self, first_shown, false);
        int32_t id = next_token(&self, (uint64_t)draw);
        stopped = stops(&self, id);
        if (!stopped)
            PUSH(&self.ids, id);
    }
    if (self.settings.json)
        print_json(&self, first_new, stopped);
    else
        print_new_text(&self, first_shown, true);
    return 0;
}
