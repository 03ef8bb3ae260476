#include "asking.h"

#include <time.h>

#include "base_model.h"
#include "formats/run/run_step.h"

#define AT(field) OPTION_AT(asking_settings, field)
static const option shared_options[] = {
    {"system", AT(system), .help = "In a chat, the system's message."},
    {"chat-template-kwargs", AT(variables),
     .help = "In a chat, a JSON object of variables for the template, such as {\"enable_thinking\": false}."},
    {"tokens", AT(tokens), .min = 1, .max = 1 << 24,
     .help = "The most tokens to add. The end of a text or turn stops it sooner. This and the next five default to the "
             "model's generation_config.json; else it is 100 for a text, 512 for an answer, and 2,048 in `chat`."},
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
    {"step", AT(step), .fallback = "last",
     .help = "Of a run: a step that has a checkpoint, best (by validation loss) or last."},
    {"base", AT(is_base), .fallback = "false",
     .help = "Ask the model as it was before tuning: with the adapter off, or the one that the run started from."},
    SESSION_OPTIONS(asking_settings),
    {0},
};

option *asking_add_options(const option *own) {
    VECTOR(option) rows = {0};
    for (; own->name; own++)
        PUSH(&rows, *own);
    for (size_t i = 0; i < COUNT(shared_options); i++)
        PUSH(&rows, shared_options[i]);
    return rows.items;
}

/* A flag that narrows the draw also turns it on. */
static bool read_sampling_rules(asking *self, const json_t *given, error *err) {
    const asking_settings *settings = self->settings;
    sampling *rules = &self->completer.rules;
    if (!session_read_sampling(&self->session, settings->ignores_config, rules, err))
        return false;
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

static bool read_variables(asking *self, error *err) {
    if (!self->settings->variables)
        return true;
    if (!json_is_object(self->variables = json_loads(self->settings->variables, JSON_REJECT_DUPLICATES, NULL)))
        return fail(err, ERR_INPUT, "--chat-template-kwargs must be a JSON object");
    if (!session_chat(&self->session, err))
        return false;
    const char *name;
    json_t *value;
    json_object_foreach (self->variables, name, value)
        if (!chat_mentions(self->session.chat, name))
            return fail(err, ERR_INPUT, "--chat-template-kwargs: the model's template has no variable `%s`", name);
    return true;
}

/* The tokenizer, the template and the generation settings stay the tuned model's, so that only the weights differ. */
static bool switch_to_base(asking *self, error *err) {
    inference base;
    if (!base_model_open(&self->session.model, &base, err))
        return wrap(err, "--base");
    self->session.tuned_vocabulary = self->session.model.architecture.vocabulary;
    inference_close(&self->session.model);
    self->session.model = base;
    return true;
}

bool asking_open(asking *self, const char *typed, const asking_settings *settings, const json_t *given, error *err) {
    self->settings = settings;
    self->completer = (completer){&self->session, &settings->session, .most_tokens = settings->tokens,
                                  .usual_chat_tokens = USUAL_CHAT_TOKENS, .seed = settings->seed};
    const bool has_step = !text_equal(settings->step, "last");
    file_path of_step;
    if (has_step && settings->is_base)
        return fail(err, ERR_INPUT, "--base and --step both choose the weights; give one");
    if (settings->system && text_valid_utf8(settings->system, strlen(settings->system)) < strlen(settings->system))
        return fail(err, ERR_INPUT, "the system's message is not valid UTF-8");
    if ((has_step && !run_step_locate(path_expand(typed).text, settings->step, &of_step, err)) ||
        !session_open(&self->session, has_step ? of_step.text : typed, &settings->session, err) ||
        !session_check_generates(&self->session.model, typed, err))
        return false;
    self->weights = path_format("%s", session_weights_folder(&self->session));
    return read_sampling_rules(self, given, err) && read_variables(self, err) &&
           (!settings->is_base || switch_to_base(self, err));
}

bool asking_encode_chat(asking *self, const json_t *messages, token_list *ids, error *err) {
    return session_chat(&self->session, err) &&
           chat_encode_prompt(self->session.chat, self->session.encoder,
                              (chat_input){messages, NULL, time(NULL), self->variables}, ids, err);
}

bool asking_add_message(json_t *messages, const char *role, const char *text, error *err) {
    return json_array_append_new(messages, json_pack("{ss ss}", "role", role, "content", text)) == 0 ||
           fail(err, ERR_INPUT, "the %s's message is not valid UTF-8", role);
}
