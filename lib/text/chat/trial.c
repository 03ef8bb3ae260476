/* Opens a template, and learns how it opens and ends an assistant's turn by rendering a small chat. */
#include "text/chat/turns.h"
#include "text/slices.h"
#include "text/tokenizer/pipeline.h"

#define ANSWER "Seventeen plums"

typedef struct {
    chat_input chat;
    size_t index; /* of the answer's message */
    jinja_output whole;
    byte_range turn;
} trial;

static json_t *trial_messages(bool has_system, bool goes_on) {
    json_t *messages = json_array();
    const char *const turns[][2] = {
        {"system", "Be brief"}, {"user", "How many"}, {"assistant", ANSWER}, {"user", "Why"}};
    for (size_t i = !has_system; i < COUNT(turns) - !goes_on; i++)
        json_array_append_new(messages, json_build("{ss ss}", "role", turns[i][0], "content", turns[i][1]));
    return messages;
}

static json_t *trial_tools(void) {
    return json_build("[{ss s{ss ss s{ss s{} s[]}}}]", "type", "function", "function", "name", "count", "description",
                      "Counts", "parameters", "type", "object", "properties", "required");
}

/* The added token that ends the text: the end-of-text token if it is there, or else the last. Where no loop marks the
 * turn it is the first, since the text may then go on with what ends the whole chat. */
static int32_t closing_token(const tokenizer *tokens, token_encoder *encoder, const trial *run, byte_range range) {
    token_list ids = {0};
    target_list covered = {0};
    coverage_encode(tokens, encoder, slice_of(&run->whole.text), false, &range, 1, &ids, &covered);
    int32_t found = -1;
    for (size_t i = 0; i < covered.count && (found < 0 || (found != tokens->end_id && run->whole.regions.count)); i++)
        if (covered.items[i] && added_content(&tokens->added, ids.items[i]).text)
            found = ids.items[i];
    free(ids.items);
    free(covered.items);
    return found;
}

/* The added token that comes first after the turn, with only white space between. */
static int32_t following_token(const tokenizer *tokens, const trial *run) {
    text_slice text = slice_of(&run->whole.text), longest = SLICE("");
    size_t next = slice_skip_spaces(text, run->turn.end);
    EACH (token, &tokens->added.tokens) {
        text_slice content = added_content(&tokens->added, token->id);
        if (content.size > longest.size && slice_has_at(text, next, content))
            longest = content;
    }
    return longest.size ? added_id(&tokens->added, longest) : -1;
}

static void learn_closing(chat_format *self, const tokenizer *tokens, const trial *run, size_t answer_end) {
    text_slice tail = slice_cut(slice_of(&run->whole.text), answer_end, run->turn.end);
    tail.size = slice_trimmed_size(tail);
    size_t start = slice_skip_spaces(tail, 0);
    token_encoder *encoder = token_encoder_new(tokens);
    self->closing_id =
        tail.size ? closing_token(tokens, encoder, run, (byte_range){answer_end + start, answer_end + tail.size})
                  : following_token(tokens, run);
    token_encoder_free(encoder);
    tail = self->closing_id >= 0 ? added_content(&tokens->added, self->closing_id) : slice_cut(tail, start, tail.size);
    buffer_append(&self->closing, tail.text, tail.size);
}

static void learn(chat_format *self, const tokenizer *tokens, const trial *run) {
    CHECK(run->whole.text.items);
    const char *turn = run->whole.text.items + run->turn.start;
    const char *answer = memmem(turn, run->turn.end - run->turn.start, ANSWER, strlen(ANSWER));
    self->header.count = 0;
    if (answer && self->header_is_fixed)
        buffer_append(&self->header, turn, (size_t)(answer - turn));
    else
        chat_find_header(self, &run->chat, &run->whole, run->index, run->turn, &self->header);
    if (answer)
        learn_closing(self, tokens, run, (size_t)(answer - run->whole.text.items) + strlen(ANSWER));
}

static bool try_chat(chat_format *self, const tokenizer *tokens, bool has_system, bool has_tools, bool goes_on,
                     error *err) {
    json_t *messages = trial_messages(has_system, goes_on), *tools = has_tools ? trial_tools() : NULL;
    trial run = {.chat = {.messages = messages, .tools = tools, .unix_seconds = CHAT_TRAINING_UNIX_SECONDS},
                 .index = 1 + has_system};
    bool ok = chat_render(self, &run.chat, json_array_size(messages), false, &run.whole, err);
    if (ok && chat_find_turn(self, &run.chat, &run.whole, run.index, &run.turn, &(error){0}))
        learn(self, tokens, &run);
    if (ok && !goes_on) {
        chat_learn_places(self, &run.chat);
        chat_learn_endings(self, tokens, &run.chat);
    }
    jinja_output_free(&run.whole);
    json_decref(messages);
    json_decref(tools);
    return ok;
}

bool chat_format_open(chat_format *self, const tokenizer *tokens, const template_source *source,
                      const json_t *special_tokens, error *err) {
    *self = (chat_format){.name = source->name, .special_tokens = special_tokens, .closing_id = -1};
    if (!jinja_parse(slice_of(&source->text), source->name, &self->template, err))
        return false;
    self->header_is_fixed = !strstr(source->text.items, "add_generation_prompt");
    /* A template may insist on a system prompt or on tools. If all trials fail, the error of the plainest chat is
     * reported. */
    error later;
    for (int attempt = 0; attempt < 4; attempt++) {
        bool has_system = attempt & 1, has_tools = attempt & 2;
        if (!try_chat(self, tokens, has_system, has_tools, false, attempt ? &later : err))
            continue;
        /* Some models stop at the mark of the next turn. */
        if (!self->closing.count) {
            try_chat(self, tokens, has_system, has_tools, true, &later);
            self->closes_late = self->closing.count;
        }
        return true;
    }
    return false;
}

void chat_format_free(chat_format *self) {
    jinja_free(self->template);
    free(self->header.items);
    free(self->closing.items);
    free(self->prompt_ending.items);
    free(self->other_stop_ids.items);
    free(self->earlier_closing.items);
    free(self->result_opening.items);
    free(self->result_closing.items);
}
