#include "samples.h"

#include "stages/trainer/commands/generate/printing.h"

enum { USUAL_TOKENS = 64, MOST_PROMPTS = 64 };

#define SEPARATOR " | " /* with its spaces, since special tokens and code have bars too */

#define AT(field) OPTION_AT(sample_settings, field)
const option sample_options[] = {
    {"sample_prompts", AT(prompts), .resume = RESUME_FREE, .training_only = true,
     .help = "Prompts whose greedy answers are recorded at each evaluation, as `a | b` with both spaces, or as a JSON "
             "list. If "
             "the data has chats, each is what a user says; otherwise it is a text to continue."},
    {"sample_system", AT(system), .resume = RESUME_FREE, .training_only = true,
     .help = "The system's message before each of those prompts, if the data has chats."},
    {"sample_tokens", AT(tokens), .min = 1, .max = 1 << 16, .resume = RESUME_FREE, .training_only = true,
     .help = "The most tokens in such an answer; 64 unless set."},
    {0},
};

static bool is_json_list(const char *text) {
    const char *first = *text == '[' ? text + 1 + strspn(text + 1, " \t\n") : "";
    return *first && strchr("\"'{[", *first);
}

/* A new list; NULL if it is JSON and invalid. */
static json_t *list_prompts(const char *text) {
    if (is_json_list(text))
        return json_loads(text, 0, NULL);
    json_t *list = json_array();
    for (const char *end = text; end; text = end ? end + strlen(SEPARATOR) : NULL) {
        end = strstr(text, SEPARATOR);
        char *prompt = text_trimmed(text, end ? (size_t)(end - text) : strlen(text));
        json_array_append_new(list, json_text(prompt));
        free(prompt);
    }
    return list;
}

bool samples_check(const sample_settings *settings, error *err) {
    if (!settings->prompts && settings->system)
        return fail_key(err, "sample_system", "needs trainer.sample_prompts; `trainer.sample_system=` unsets it");
    if (!settings->prompts)
        return settings->tokens == OPTION_UNSET ||
               fail_key(err, "sample_tokens", "needs trainer.sample_prompts; `trainer.sample_tokens=` unsets it");
    json_t *list = list_prompts(settings->prompts);
    const size_t count = json_array_size(list);
    bool are_texts = count > 0;
    for (size_t i = 0; i < count; i++)
        are_texts &= json_string_length(json_array_get(list, i)) > 0;
    json_decref(list);
    if (!are_texts)
        return fail_key(err, "sample_prompts",
                        "must be texts with ` | ` between them, or a JSON list of texts, none empty");
    return count <= MOST_PROMPTS || fail_key(err, "sample_prompts", "takes up to %d prompts", MOST_PROMPTS);
}

static bool encode(const sample_reading *how, const chat_template *chat, const char *system, const json_t *prompt,
                   token_list *ids, error *err) {
    token_encoder *encoder = token_encoder_new(how->tokenizer);
    json_t *messages = json_build("[{ss sO}]", "role", "user", "content", prompt);
    if (system)
        json_array_insert_new(messages, 0, json_build("{ss so}", "role", "system", "content", json_text(system)));
    if (!chat && tokenizer_begin_id(how->tokenizer) >= 0)
        PUSH(ids, tokenizer_begin_id(how->tokenizer));
    const chat_input asked = {messages, .unix_seconds = CHAT_TRAINING_UNIX_SECONDS};
    const bool ok = chat ? chat_encode_prompt(chat, encoder, asked, ids, err)
                         : token_encode(encoder, json_string_value(prompt), json_string_length(prompt), false, ids) ||
                               token_encoder_refuse(encoder, err);
    json_decref(messages);
    token_encoder_free(encoder);
    if (!ok)
        return false;
    EACH (id, ids)
        if (*id >= how->vocabulary)
            return fail(err, ERR_INPUT, "it has the token id %d, outside the model's vocabulary", *id);
    return (ids->count && (int64_t)ids->count <= how->context) ||
           fail(err, ERR_INPUT, "it has %zu tokens, and the model reads 1 to %" PRId64, ids->count, how->context);
}

bool samples_open(samples *self, const sample_settings *settings, sample_reading how, error *err) {
    if (settings->system && !how.are_chats)
        return fail_key(err, "sample_system", "is for chats, and the data has none");
    json_t *prompts = list_prompts(settings->prompts);
    const int64_t count = (int64_t)json_array_size(prompts);
    *self = (samples){.shape.count = count,
                      .prompts = prompts,
                      .ids = NEW_ARRAY(token_list, count),
                      .most_tokens = settings->tokens == OPTION_UNSET ? USUAL_TOKENS : settings->tokens,
                      .tokenizer = how.tokenizer,
                      .rules = {.top_p = 1, .repetition_penalty = 1, .stop_ids = how.stop_ids}};
    chat_template *chat = NULL;
    bool ok = !how.are_chats || chat_open(how.tokenizer, &chat, err);
    if (chat)
        chat_add_stop_ids(chat, &self->rules.stop_ids);
    for (int64_t i = 0; ok && i < count; i++) {
        ok = encode(&how, chat, settings->system, json_array_get(prompts, (size_t)i), &self->ids[i], err) ||
             wrap(err, "prompt %" PRId64, i + 1);
        self->shape.context =
            MAX(self->shape.context, MIN((int64_t)self->ids[i].count + self->most_tokens, how.context));
    }
    chat_free(chat);
    return ok || blame(err, "sample_prompts");
}

/* Its passes are no longer than the trainer's, whose buffers they use. */
static generator *new_generator(sample_shape shape, model *of, const tape *lender, int64_t vocabulary) {
    return generator_new(&(generator_settings){of, shape.context, vocabulary, .most_sequences = shape.count,
                                               .pass_tokens = lender->rows->capacity.tokens, .lender = lender});
}

json_t *samples_answer(const samples *self, model *of, const tape *lender, stage *owner, int64_t step) {
    const int64_t count = self->shape.count;
    generator *engine = new_generator(self->shape, of, lender, tokenizer_size(self->tokenizer));
    token_list *answers = NEW_ARRAY(token_list, count);
    for (int64_t i = 0; i < count; i++)
        CHECK(generator_submit(engine,
                               &(generation_request){i, self->ids[i].items, (int64_t)self->ids[i].count,
                                                     self->most_tokens, .rules = &self->rules},
                               &(error){0}));
    while (generator_unfinished(engine)) {
        stage_progress(owner, step, "answering the sample prompts");
        const generated_tokens *made = generator_step(engine);
        EACH (token, made)
            if (token->stopped != STOP_TOKEN)
                PUSH(&answers[token->tag], token->id);
    }
    generator_free(engine);
    json_t *records = json_array();
    for (int64_t i = 0; i < count; i++) {
        json_array_append_new(records,
                              json_build("{sI sO so}", "step", step, "prompt", json_array_get(self->prompts, (size_t)i),
                                         "answer", completion_text(self->tokenizer, &answers[i])));
        free(answers[i].items);
    }
    free(answers);
    return records;
}

void samples_rehearse(sample_shape shape, model *of, const tape *lender) {
    generator *engine = new_generator(shape, of, lender, 1);
    const sampling greedy = {.top_p = 1, .repetition_penalty = 1};
    CHECK(generator_submit(engine, &(generation_request){0, &(int32_t){0}, 1, 1, .rules = &greedy}, &(error){0}));
    while (generator_unfinished(engine))
        generator_step(engine);
    generator_free(engine);
}
