#include "generate.h"

#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/random.h"
#include "generate/generator.h"
#include "session.h"
#include "stdin_lines.h"
#include "text/chat/chat.h"

typedef struct {
    const char *prompt, *chat, *system, *variables;
    int64_t tokens, top_k, seed;
    double temperature, top_p, min_p, repetition_penalty;
    bool json, ignores_config;
    session_settings session;
} generate_settings;

#define AT(field) OPTION_AT(generate_settings, field)
static const option options[] = {
    {"prompt", AT(prompt),
     .help = "The text to continue. Without it or --chat, each line of a file or pipe on standard input is one."},
    {"chat", AT(chat),
     .help = "Instead, what a user says. It goes through the chat template, and the answer is printed."},
    {"system", AT(system), .help = "With --chat, the system's message."},
    {"chat-template-kwargs", AT(variables),
     .help = "With --chat, a JSON object of variables for the template, such as {\"enable_thinking\": false}."},
    {"tokens", AT(tokens), .min = 1, .max = 1 << 24,
     .help = "The most tokens to add. The end of a text or turn stops it sooner. This and the next five default to the "
             "model's generation_config.json; else it is 100, or with --chat 512."},
    {"temperature", AT(temperature), .help = "0 always takes the likeliest token; 0.8 for a model without settings."},
    {"top-k", AT(top_k), .min = 1, .word = "all", .help = "Draws among this many of the likeliest tokens; else 50."},
    {"top-p", AT(top_p), .max = 1, .help = "Draws among the fewest tokens whose probabilities add up to this."},
    {"min-p", AT(min_p), .max = 1,
     .help = "Draws among the tokens with at least this share of the greatest probability."},
    {"repetition-penalty", AT(repetition_penalty), .min = 0.01, .max = 100,
     .help = "Above 1, makes the tokens of the text so far less likely."},
    {"ignore-generation-config", AT(ignores_config), .fallback = "false",
     .help = "Take only the stop ids from the model's generation settings."},
    {"seed", AT(seed), .fallback = "0", .help = "The same seed gives the same sample."},
    {"json", AT(json), .fallback = "false",
     .help = "Print a JSON line for each prompt: the new text and ids, and whether the model stopped by itself."},
    SESSION_OPTIONS(generate_settings),
    {0},
};

typedef struct {
    generate_settings settings;
    inference_session session;
    sampling rules;
    generator *engine;
    token_list ids;
    size_t printed_bytes;
} generate_command;

static generate_command process;

/* Prints what is new. The last few bytes are held back while they may be the start of a character. */
static void print_new_text(generate_command *self, size_t first_id, bool last) {
    buffer text = {0};
    buffer_append(&text, "", 0);
    tokenizer_decode(self->session.tokenizer, self->ids.items + first_id, self->ids.count - first_id, &text);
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

/* A flag that narrows the draw also turns it on. */
static bool read_sampling_rules(generate_command *self, const json_t *given, error *err) {
    const generate_settings *settings = &self->settings;
    const model_source *source = &self->session.model.source;
    const file_path path = path_join(model_source_generation_folder(source), "generation_config.json");
    sampling *rules = &self->rules;
    if (!sampling_read(path_exists(path.text) ? path.text : source->base.config_path.text, settings->ignores_config,
                       rules, err))
        return false;
    PUSH(&rules->stop_ids, tokenizer_end_id(self->session.tokenizer));
    if (json_get_text(given, "top-k") || json_get_text(given, "top-p") || json_get_text(given, "min-p"))
        rules->temperature = rules->stated_temperature;
    if (json_get_text(given, "temperature"))
        rules->temperature = settings->temperature;
    if (json_get_text(given, "top-k"))
        rules->top_k = settings->top_k == OPTION_UNSET ? 0 : settings->top_k;
    if (json_get_text(given, "top-p"))
        rules->top_p = settings->top_p;
    if (json_get_text(given, "min-p"))
        rules->min_p = settings->min_p;
    if (json_get_text(given, "repetition-penalty"))
        rules->repetition_penalty = settings->repetition_penalty;
    return true;
}

static bool read_variables(const char *text, const chat_template *chat, json_t **out, error *err) {
    if (!text)
        return true;
    if (!json_is_object(*out = json_loads(text, JSON_REJECT_DUPLICATES, NULL)))
        return fail(err, ERR_INPUT, "--chat-template-kwargs must be a JSON object");
    const char *name;
    json_t *value;
    json_object_foreach (*out, name, value)
        if (!chat_mentions(chat, name))
            return fail(err, ERR_INPUT, "--chat-template-kwargs: the model's template has no variable `%s`", name);
    return true;
}

static bool encode_chat(generate_command *self, error *err) {
    const generate_settings *settings = &self->settings;
    const char *const turns[][2] = {{"system", settings->system}, {"user", settings->chat}};
    json_t *messages = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT(turns); i++)
        if (turns[i][1] &&
            json_array_append_new(messages, json_pack("{ss ss}", "role", turns[i][0], "content", turns[i][1])) != 0)
            ok = fail(err, ERR_INPUT, "the %s's message is not valid UTF-8", turns[i][0]);
    chat_template *chat = NULL;
    json_t *variables = NULL;
    ok = ok && chat_open(self->session.tokenizer, &chat, err) &&
         read_variables(settings->variables, chat, &variables, err) &&
         chat_encode_prompt(chat, self->session.encoder, (chat_input){messages, NULL, time(NULL), variables},
                            &self->ids, err);
    if (ok)
        chat_add_stop_ids(chat, &self->rules.stop_ids);
    chat_free(chat);
    json_decref(variables);
    json_decref(messages);
    return ok && session_check_ids(&self->session, &self->ids, err);
}

/* *first_shown is where what is printed starts: after the id that opens a text, or after the whole chat. */
static bool encode_prompt(generate_command *self, const char *prompt, size_t size, size_t *first_shown, error *err) {
    const generate_settings *settings = &self->settings;
    const tokenizer *tokens = self->session.tokenizer;
    if (!(settings->chat ? encode_chat(self, err) : session_encode(&self->session, prompt, size, &self->ids, err)))
        return false;
    *first_shown = settings->chat ? self->ids.count : tokenizer_begin_id(tokens) >= 0 || !self->ids.count;
    if (!self->ids.count && tokenizer_end_id(tokens) >= 0)
        PUSH(&self->ids, tokenizer_end_id(tokens));
    return (self->ids.count > 0 ||
            fail(err, ERR_INPUT, "this tokenizer has no token to start from; give a --prompt")) &&
           session_check_ids(&self->session, &self->ids, err);
}

static bool open_model(generate_command *self, const char *typed, error *err) {
    const generate_settings *settings = &self->settings;
    if (settings->chat && settings->prompt)
        return fail(err, ERR_INPUT, "give --prompt or --chat, not both");
    if (!settings->chat && (settings->system || settings->variables))
        return fail(err, ERR_INPUT, "%s needs --chat", settings->system ? "--system" : "--chat-template-kwargs");
    if ((settings->chat || settings->prompt) && !stdin_refuse_file(settings->chat ? "--chat" : "--prompt", err))
        return false;
    if (!session_open(&self->session, typed, &settings->session, err))
        return false;
    if (self->session.model.architecture.input == INPUT_PIXELS)
        return fail(err, ERR_INPUT, "%s reads images and cannot generate; `gradpipe predict` asks it", typed);
    if (self->session.model.architecture.is_encoder)
        return fail(err, ERR_INPUT, "%s is an encoder, which classifies a text and cannot generate one; %s", typed,
                    self->session.model.tuning.classes ? "`gradpipe predict` asks it"
                                                       : "train it with run.task = classify");
    return !self->session.model.tuning.classes ||
           fail(err, ERR_INPUT, "%s is a classifier; `gradpipe predict` asks it", typed);
}

static bool count_new_tokens(const generate_command *self, int64_t *out, error *err) {
    const sampling *rules = &self->rules;
    const int64_t context = inference_context(&self->session.model);
    if ((int64_t)self->ids.count > context)
        return fail(err, ERR_INPUT, "the prompt has %zu tokens, and the model reads at most %" PRId64, self->ids.count,
                    context);
    *out = self->settings.tokens != OPTION_UNSET ? self->settings.tokens
           : rules->max_new_tokens               ? rules->max_new_tokens
           : rules->max_length                   ? rules->max_length - (int64_t)self->ids.count
           : self->settings.chat                 ? 512
                                                 : 100;
    return *out > 0 ||
           fail(err, ERR_INPUT,
                "the prompt fills the max_length of the model's generation settings, %" PRId64 " tokens; give --tokens",
                rules->max_length);
}

/* The weights are read only once a prompt has been accepted. */
static bool make_room(generate_command *self, int64_t new_tokens, error *err) {
    inference *running = &self->session.model;
    const int64_t context = MIN(inference_context(running), (int64_t)self->ids.count + new_tokens);
    if (self->engine && context <= running->most_ids)
        return true;
    generator_free(self->engine);
    if (!(running->model ? inference_make_room(running, context, err)
                         : session_load(&self->session, &self->settings.session, context, false, err)))
        return false;
    self->engine = generator_new(&(generator_settings){running->model, running->most_ids,
                                                       tokenizer_size(self->session.tokenizer), .most_sequences = 1});
    return true;
}

static void print_json(const generate_command *self, size_t first_new, bool stopped) {
    buffer text = {0};
    json_t *ids = json_array();
    buffer_append(&text, "", 0);
    tokenizer_decode(self->session.tokenizer, self->ids.items + first_new, self->ids.count - first_new, &text);
    for (size_t i = first_new; i < self->ids.count; i++)
        json_array_append_new(ids, json_integer(self->ids.items[i]));
    json_t *whole = json_stringn(text.items, text.count); /* keeps a NUL, but takes only UTF-8 */
    json_t *answer =
        json_build("{so so sb}", "text", whole ? whole : json_text(text.items), "ids", ids, "stopped", stopped);
    json_print(answer);
    json_decref(answer);
    free(text.items);
}

static bool answer(const char *prompt, size_t size, error *err) {
    generate_command *self = &process;
    size_t first_shown;
    int64_t most;
    self->ids.count = self->printed_bytes = 0;
    if (!encode_prompt(self, prompt, size, &first_shown, err) || !count_new_tokens(self, &most, err) ||
        !make_room(self, most, err))
        return false;
    const size_t first_new = self->ids.count;
    bool stopped = false;
    const generation_request request = {.ids = self->ids.items,
                                        .count = (int64_t)first_new,
                                        .most_tokens = most,
                                        .rules = &self->rules,
                                        .key = random_key(self->settings.seed, "generate"),
                                        .slides = true};
    if (!generator_submit(self->engine, &request, err))
        return false;
    while (generator_unfinished(self->engine)) {
        if (!self->settings.json)
            print_new_text(self, first_shown, false);
        const generated_tokens *made = generator_step(self->engine);
        EACH (token, made)
            if (!(stopped = token->stopped == STOP_TOKEN))
                PUSH(&self->ids, token->id);
    }
    if (self->settings.json)
        print_json(self, first_new, stopped);
    else
        print_new_text(self, first_shown, true);
    return (fflush(stdout) == 0 && !ferror(stdout)) || fail_errno(err, ERR_SYSTEM, "writing standard output");
}

static bool input_is_redirected(void) {
    struct stat info;
    return fstat(STDIN_FILENO, &info) == 0 && (S_ISREG(info.st_mode) || S_ISFIFO(info.st_mode));
}

static bool answer_all(const generate_settings *settings, error *err) {
    const char *prompt = settings->prompt ? settings->prompt : "";
    int64_t lines = 0;
    if (!settings->prompt && !settings->chat && input_is_redirected() && !stdin_each_line(answer, NULL, &lines, err))
        return false;
    return lines > 0 || answer(prompt, strlen(prompt), err);
}

int generate_main(int argc, char **argv) {
    json_t *given;
    text_list words = options_command_values(argc, argv, "MODEL_OR_RUN",
                                             "Prints the prompt and a sampled continuation, or the answer in a chat.",
                                             options, &process.settings, &given);
    error err;
    const bool ok = open_model(&process, words.items[0], &err) && read_sampling_rules(&process, given, &err) &&
                    answer_all(&process.settings, &err);
    text_list_free(&words);
    json_decref(given);
    return ok ? 0 : error_print("gradpipe generate", &err);
}
