#include "vocabulary.h"

#include <ctype.h>

#include "splitting.h"
#include "text/chat/turns.h"

#define KEY "tokenizer.ggml."
#define SPACE_MARK "\u2581"

typedef enum {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
    TOKEN_BYTE
} token_kind;

typedef struct {
    gguf_text *text;
    const tokenizer *words;
    gguf_splitting splitting;
    int64_t rows;
    gguf_header *header;
    text_list *notes;
} describer;

static bool is_named(text_slice name, const char *text) {
    return name.size == strlen(text) && memcmp(name.text, text, name.size) == 0;
}

static bool is_one_of(text_slice name, const char *const *list) {
    while (*list && !is_named(name, *list))
        list++;
    return *list;
}

char *gguf_text_trial_prompt(const gguf_text *self, const char *roles) {
    json_t *messages = json_array();
    for (size_t i = 0; roles[i]; i++)
        json_array_append_new(messages, json_build("{ss ss}", "role",
                                                   roles[i] == 's'   ? "system"
                                                   : roles[i] == 'u' ? "user"
                                                                     : "assistant",
                                                   "content", path_format(GGUF_SAID "%zu", i).text));
    const chat_input chat = {messages, .unix_seconds = CHAT_TRAINING_UNIX_SECONDS};
    jinja_output output = {0};
    char *prompt = NULL;
    if (chat_render(chat_plain_format(self->chat), &chat, strlen(roles), true, &output, &(error){0}) &&
        output.text.count)
        prompt = text_copy(output.text.items);
    jinja_output_free(&output);
    json_decref(messages);
    return prompt;
}

/* ---- The tokens ---- */

static token_kind kind_of_added(const describer *self, const added_token *token) {
    /* llama.cpp prints no control token, and its parser of Gemma 4's answers must see these. */
    static const char *const parsed[] = {"<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
                                         "<|tool_response>", "<tool_response|>", "<|\"|>",       NULL};
    const text_slice name = added_content(&self->words->added, token->id);
    if (token->special && !is_one_of(name, parsed))
        return TOKEN_CONTROL;
    /* A user-defined token is printed as it is spelt, so a run of marks must be an ordinary one. */
    const bool is_marked = !self->words->pretokenizer.byte_level &&
                           vocabulary_id(&self->words->model.vocabulary, name) >= 0 &&
                           memmem(name.text, name.size, SPACE_MARK, strlen(SPACE_MARK));
    return is_marked ? TOKEN_NORMAL : TOKEN_USER_DEFINED;
}

static void put_tokens(const describer *self) {
    const tokenizer *words = self->words;
    token_kind *kinds = NEW_ARRAY(token_kind, MAX(self->rows, words->size));
    for (int byte = 0; byte < 256 && !words->pretokenizer.byte_level; byte++)
        if (words->model.bpe.byte_ids[byte] >= 0)
            kinds[words->model.bpe.byte_ids[byte]] = TOKEN_BYTE;
    EACH (token, &words->added.tokens)
        kinds[token->id] = kind_of_added(self, token);
    json_t *names = json_array(), *types = json_array();
    for (int32_t id = 0; id < self->rows; id++) {
        const text_slice name = token_name(words, id);
        json_array_append_new(names,
                              name.size ? json_stringn_nocheck(name.text, name.size) : json_sprintf("[PAD%d]", id));
        json_array_append_new(types, json_integer(!name.size ? TOKEN_UNUSED : kinds[id] ? kinds[id] : TOKEN_NORMAL));
    }
    gguf_put(self->header, KEY "tokens", GGUF_TEXT, names);
    gguf_put(self->header, KEY "token_type", GGUF_INT32, types);
    free(kinds);
}

static void put_merges(const describer *self) {
    const bpe_model *bpe = &self->words->model.bpe;
    const struct pair_slot **by_rank = NEW_ARRAY(const struct pair_slot *, bpe->merged.count + 1);
    for (size_t i = 0; i < bpe->ranks.capacity; i++)
        if (bpe->ranks.slots[i].value >= 0)
            by_rank[bpe->ranks.slots[i].value] = &bpe->ranks.slots[i];
    json_t *merges = json_array();
    for (size_t rank = 0; rank < bpe->merged.count; rank++) {
        if (!by_rank[rank]) /* the same pair is listed again later */
            continue;
        const text_slice left = vocabulary_text(bpe->vocabulary, by_rank[rank]->left);
        const text_slice right = vocabulary_text(bpe->vocabulary, by_rank[rank]->right);
        json_array_append_new(merges,
                              json_sprintf("%.*s %.*s", (int)left.size, left.text, (int)right.size, right.text));
    }
    gguf_put(self->header, KEY "merges", GGUF_TEXT, merges);
    free(by_rank);
}

/* The earlier a token's first merge, the higher its score. */
static void put_scores(const describer *self) {
    const token_list *merged = &self->words->model.bpe.merged;
    json_t *scores = json_array();
    for (int64_t id = 0; id < self->rows; id++)
        json_array_append_new(scores, json_real(-(double)merged->count));
    for (size_t rank = merged->count; rank-- > 0;)
        json_real_set(json_array_get(scores, (size_t)merged->items[rank]), -(double)rank);
    gguf_put(self->header, KEY "scores", GGUF_FLOAT, scores);
}

/* Added tokens past the embedding, such as a wrapper's for images, are left out. */
static bool check_size(const describer *self, error *err) {
    const size_t needed = self->words->model.vocabulary.entries.count;
    for (int32_t id = (int32_t)self->rows; (size_t)id < needed; id++)
        if (!added_content(&self->words->added, id).text)
            return fail(err, ERR_INPUT, "the tokenizer has %zu tokens, and the model only %" PRId64, needed,
                        self->rows);
    return true;
}

/* ---- What comes before and around a prompt ---- */

static void put_id(const describer *self, const char *key, int32_t id) {
    if (id >= 0 && id < self->rows)
        gguf_put_size(self->header, key, id);
}

/* llama.cpp has one rule for plain prompts and chats. Where ours differ, a model with a template gets that of chats. */
static void put_opening(const describer *self) {
    gguf_text *text = self->text;
    const int32_t begin = self->words->begin_id, named = tokenizer_named_id(self->words, "bos_token");
    const prepend_scheme prefix = self->splitting.prefix;
    text->adds_begin = begin >= 0 && (!text->chat || chat_plain_format(text->chat)->writes_begin);
    put_id(self, KEY "bos_token_id", begin >= 0 ? begin : named >= 0 ? named : text->rules.stop_ids.items[0]);
    gguf_put_flag(self->header, KEY "add_bos_token", text->adds_begin);
    gguf_put_flag(self->header, KEY "add_eos_token", false);
    if (begin >= 0 && !text->adds_begin)
        PUSH(self->notes, text_copy("the chat template writes no BOS, so llama.cpp is told to add none; start a plain "
                                    "prompt with that token yourself"));
    if (self->words->pretokenizer.byte_level)
        return;
    const bool omits_prefix = prefix == PREPEND_FIRST && text->chat;
    gguf_put_flag(self->header, KEY "add_space_prefix", prefix && !omits_prefix);
    if (omits_prefix)
        PUSH(self->notes,
             text_copy("llama.cpp is told to put no space before a text, since it would also put one after "
                       "each special token of a chat; start a plain prompt with a space yourself"));
}

/* That rule drops the spaces after all special tokens but these, and needs them and </s> to exist. */
static bool strips_as_phi(const describer *self) {
    static const char *const spared[] = {"<unk>", "<s>", "<|endoftext|>", NULL};
    int found = 0;
    EACH (token, &self->words->added.tokens) {
        const text_slice name = added_content(&self->words->added, token->id);
        if (token->lstrip || token->rstrip == is_one_of(name, spared))
            return false;
        found += is_one_of(name, spared) || is_named(name, "</s>");
    }
    return found == 4;
}

static bool strips_within(const added_token *token, text_slice name, const char *prompt) {
    for (const char *at = prompt; (at = memmem(at, strlen(at), name.text, name.size)); at += name.size)
        if ((token->lstrip && at > prompt && isspace((unsigned char)at[-1])) ||
            (token->rstrip && isspace((unsigned char)at[name.size])))
            return true;
    return false;
}

/* llama.cpp seeks an added token in the raw text, and takes nothing with it. That must not change every chat. */
static bool check_added(const describer *self, error *err) {
    const bool is_phi = self->text->strips_as_phi = strips_as_phi(self);
    char *prompt = self->text->chat ? gguf_text_trial_prompt(self->text, "uau") : NULL;
    bool ok = true, differs = false;
    EACH (token, &self->words->added.tokens) {
        const text_slice name = added_content(&self->words->added, token->id);
        const bool needs_space = token->normalized && self->splitting.prefix && token->pattern.count > name.size;
        const bool strips = !is_phi && (token->lstrip || token->rstrip);
        differs |= needs_space || strips;
        if (ok && prompt && name.size && memmem(prompt, strlen(prompt), name.text, name.size) &&
            (needs_space || (strips && strips_within(token, name, prompt))))
            ok = fail(err, ERR_INPUT,
                      "the tokenizer cannot go into a GGUF file, since llama.cpp would give every chat other ids: it "
                      "does not heed `%s` of the template's token %.*s",
                      needs_space     ? "normalized"
                      : token->rstrip ? "rstrip"
                                      : "lstrip",
                      (int)name.size, name.text);
    }
    if (differs)
        PUSH(self->notes,
             text_copy("this tokenizer takes white space along with some special tokens; llama.cpp does not"));
    free(prompt);
    return ok;
}

/* llama.cpp gives a template only bos_token and eos_token, so the text defines any other that it names. */
static void put_template(const describer *self, const char *key, const template_source *source,
                         json_t *special_tokens) {
    buffer text = {0};
    const char *name;
    json_t *token;
    json_object_foreach (special_tokens, name, token)
        if (!text_equal(name, "bos_token") && !text_equal(name, "eos_token") &&
            !name[strspn(name, "abcdefghijklmnopqrstuvwxyz_")] && strstr(source->text.items, name)) {
            buffer_print(&text, "{%% set %s = ", name);
            json_append(&text, token, 0);
            buffer_print(&text, " %%}\n");
        }
    buffer_append(&text, source->text.items, source->text.count);
    gguf_put(self->header, key, GGUF_TEXT, json_stringn_nocheck(text.items, text.count));
    free(text.items);
}

static bool open_chat(const describer *self, error *err) {
    chat_source source = {0};
    bool ok = chat_source_read(&source, self->words, err) || source.is_default;
    if (ok && !source.is_default && (ok = chat_open(self->words, &self->text->chat, err))) {
        put_template(self, "tokenizer.chat_template", &source.plain, source.special_tokens);
        if (source.with_tools.name) {
            put_template(self, "tokenizer.chat_template.tool_use", &source.with_tools, source.special_tokens);
            gguf_put(self->header, "tokenizer.chat_templates", GGUF_TEXT, json_build("[s]", "tool_use"));
        }
    }
    chat_source_free(&source);
    return ok;
}

/* ---- Generating ---- */

static bool read_rules(const describer *self, const model_source *source, error *err) {
    gguf_text *text = self->text;
    const file_path own = path_join(model_source_generation_folder(source), "generation_config.json");
    const char *path = path_exists(own.text) ? own.text : source->base.config_path.text;
    if (!(text->states_sampling = sampling_read(path, false, &text->rules, err)))
        PUSH(self->notes, text_format("only the stop tokens of the generation settings are carried: %s", err->text));
    if (!text->states_sampling && !sampling_read(path, true, &text->rules, err))
        return false;
    token_list all = {0}, *stops = &text->rules.stop_ids;
    PUSH(&all, self->words->end_id);
    if (text->chat)
        chat_add_stop_ids(text->chat, &all);
    EACH (id, stops)
        PUSH(&all, *id);
    stops->count = 0;
    EACH (id, &all)
        if (*id >= 0 && *id < self->rows && !sampling_stops_at(&text->rules, *id))
            PUSH(stops, *id);
    free(all.items);
    return stops->count ||
           fail(err, ERR_INPUT, "a GGUF file needs an end-of-text token; name an eos_token in tokenizer_config.json");
}

static void put_rules(const describer *self) {
    static const char *const stop_keys[] = {KEY "eos_token_id", KEY "eot_token_id", KEY "eom_token_id"};
    const sampling *rules = &self->text->rules;
    json_t *all = json_array();
    for (size_t i = 0; i < rules->stop_ids.count; i++) {
        json_array_append_new(all, json_integer(rules->stop_ids.items[i]));
        if (i < COUNT(stop_keys))
            put_id(self, stop_keys[i], rules->stop_ids.items[i]);
        else
            PUSH(self->notes, text_format("llama.cpp reads three stop tokens from a file, so it may not stop at id %d",
                                          rules->stop_ids.items[i]));
    }
    gguf_put(self->header, KEY "eos_token_ids", GGUF_INT32, all); /* for Ollama */
    if (!self->text->states_sampling)
        return;
    gguf_put_real(self->header, "general.sampling.temp", rules->temperature);
    gguf_put(self->header, "general.sampling.top_k", GGUF_INT32, json_integer(MIN(rules->top_k, self->rows)));
    gguf_put_real(self->header, "general.sampling.top_p", rules->top_p);
    gguf_put_real(self->header, "general.sampling.min_p", rules->min_p);
    gguf_put_real(self->header, "general.sampling.penalty_repeat", rules->repetition_penalty);
}

bool gguf_text_describe(gguf_text *out, const model_source *source, int64_t rows, gguf_header *header, text_list *notes,
                        error *err) {
    *out = (gguf_text){0};
    if (!tokenizer_open_adapted(source->companions.text, source->adapter_folder.text, &out->words, err))
        return wrap(err, "a GGUF file needs the model's tokenizer");
    describer self = {out, out->words, .rows = rows, .header = header, .notes = notes};
    if (!gguf_splitting_find(self.words, text_equal(header->architecture, "gemma4"), &self.splitting, notes, err) ||
        !check_size(&self, err) || !open_chat(&self, err) || !check_added(&self, err) ||
        !read_rules(&self, source, err))
        return false;
    gguf_put_size(header, ".vocab_size", rows);
    gguf_put_text(header, KEY "model", self.splitting.model);
    gguf_put_text(header, KEY "pre", self.splitting.pre);
    put_tokens(&self);
    if (!self.words->pretokenizer.byte_level)
        put_scores(&self);
    if (!text_equal(self.splitting.model, "llama"))
        put_merges(&self);
    put_opening(&self);
    put_id(&self, KEY "unknown_token_id", tokenizer_named_id(self.words, "unk_token"));
    put_id(&self, KEY "padding_token_id", tokenizer_named_id(self.words, "pad_token"));
    put_rules(&self);
    return true;
}

void gguf_text_free(gguf_text *self) {
    free(self->rules.stop_ids.items);
    chat_free(self->chat);
    tokenizer_free(self->words);
}
