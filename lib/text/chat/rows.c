#include "text/chat/rows.h"

#include "base/text.h"
#include "text/chat/presence.h"
#include "text/slices.h"

/* The two texts have the same length, so that one can replace the other in a rendering without moving any offset. */
#define THINK_END "</think>"
#define HIDDEN_THINK_END "</thin\x1a>"

typedef struct {
    const chat_template *template;
    const chat_format *format;
    token_encoder *encoder;
    chat_input chat;
    const bool *learned;
    bool *pending; /* by message: is to be learned, and is in no row yet */
    chat_rows *out;
} job;

static text_slice content_of(const json_t *message) {
    const json_t *text = json_object_get(message, "content");
    return json_is_string(text) ? (text_slice){json_string_value(text), json_string_length(text)} : SLICE("");
}

static text_slice special_token(const chat_format *format, const char *name) {
    const char *text = json_get_text(format->special_tokens, name);
    return slice_from(text ? text : "");
}

static void set_content(json_t *messages, size_t index, text_slice content) {
    json_t *message = json_copy(json_array_get(messages, index));
    json_object_set_new(message, "content", json_stringn_nocheck(content.text, content.size));
    json_array_set_new(messages, index, message);
}

bool chat_keeps_end_of_text(const chat_format *format) {
    return format->closing_id < 0 && format->closing.count &&
           !slice_ends_with(slice_of(&format->closing), special_token(format, "eos_token"));
}

static text_slice without_end(const chat_format *format, text_slice text) {
    const text_slice ends[] = {chat_keeps_end_of_text(format) ? SLICE("") : special_token(format, "eos_token"),
                               format->closing_id >= 0 ? slice_of(&format->closing) : SLICE("")};
    for (size_t i = 0; i < COUNT(ends); i++) {
        const text_slice trimmed = slice_cut(text, 0, slice_trimmed_size(text));
        if (slice_ends_with(trimmed, ends[i]))
            text.size = trimmed.size - ends[i].size;
    }
    return text;
}

/* A new array, without the BOS and the ends of turns that the template is about to add. */
static json_t *without_special_tokens(const chat_format *format, const json_t *written) {
    json_t *messages = chat_first_messages(written, json_array_size(written));
    const text_slice begin = special_token(format, "bos_token");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const text_slice content = content_of(json_array_get(messages, i));
        text_slice bare = without_end(format, content);
        if (i == 0 && format->writes_begin && slice_has_at(bare, 0, begin))
            bare = slice_cut(bare, begin.size, bare.size);
        if (bare.size < content.size)
            set_content(messages, i, bare);
    }
    return messages;
}

static void overwrite_all(buffer *text, text_slice from, text_slice to) {
    for (char *at = text->items;
         at && (at = memmem(at, text->count - (size_t)(at - text->items), from.text, from.size));)
        memcpy(at, to.text, to.size);
}

/* DeepSeek's templates are made for prompts, and cut the reasoning off every turn. The model writes it all the same. */
static bool render(const job *self, const chat_input *chat, bool hides_reasoning, chat_rendering *out, error *err) {
    const size_t count = json_array_size(chat->messages);
    json_t *messages = chat_first_messages(chat->messages, count);
    const text_slice last = content_of(json_array_get(messages, count - 1));
    hides_reasoning = hides_reasoning && memmem(last.text, last.size, THINK_END, strlen(THINK_END));
    if (hides_reasoning) {
        buffer hidden = {0};
        buffer_append(&hidden, last.text, last.size);
        overwrite_all(&hidden, SLICE(THINK_END), SLICE(HIDDEN_THINK_END));
        set_content(messages, count - 1, slice_of(&hidden));
        free(hidden.items);
    }
    const chat_input given = chat_with_messages(chat, messages);
    bool ok = chat_render(self->format, &given, count, false, &out->whole, err) &&
              chat_find_targets(self->format, &given, out, err);
    if (hides_reasoning)
        overwrite_all(&out->whole.text, SLICE(HIDDEN_THINK_END), SLICE(THINK_END));
    json_decref(messages);
    return ok;
}

static bool refuse_lack(const job *self, const char *what, size_t index, error *err) {
    return fail(err, ERR_INPUT,
                "%s leaves out %s of message %zu (%s); use a model or a chat_template.jinja with a place for it, or "
                "drop such records with loader.on_bad_record=skip",
                self->format->name, what, index + 1, json_get_text(json_array_get(self->chat.messages, index), "role"));
}

static bool refuse_tools(const job *self, error *err) {
    return fail(err, ERR_INPUT,
                "%s has no place for %s; use a model or a chat_template.jinja that has one, or train without the list "
                "with loader.ignore_fields=tools",
                self->format->name, self->format->places.tools ? "all that the `tools` say" : "`tools`");
}

/* For each message, sets the offset by which the tools and all earlier context have been written. One more entry is for
 * the whole chat. From the first message whose context is incomplete, the offset is CHAT_ABSENT, and `err` says what is
 * missing. */
static void find_context(const job *self, const chat_input *chat, const chat_rendering *rendering, bool prompts,
                         size_t *ends, error *err) {
    ends[0] = chat_tools_end(self->format, chat, rendering);
    if (ends[0] == CHAT_ABSENT)
        (void)refuse_tools(self, err);
    for (size_t i = 0; i < json_array_size(chat->messages); i++) {
        ends[i + 1] = ends[i];
        if (ends[i] == CHAT_ABSENT || self->learned[i])
            continue;
        const bool is_answer = chat_is_assistant(chat, i);
        const char *lack = is_answer ? chat_turn_lack(self->format, chat, rendering, i, false) : NULL;
        const size_t end = lack        ? CHAT_ABSENT
                           : is_answer ? 0
                                       : chat_message_end(self->format, chat, rendering, i, prompts);
        ends[i + 1] = MAX(ends[i], end);
        if (end == CHAT_ABSENT)
            (void)refuse_lack(self, lack ? lack : "the text", i, err);
    }
}

/* From the first to the last byte of a message's targets; empty if it has none. */
static byte_range *targets_by_message(const chat_rendering *rendering, size_t count) {
    byte_range *slices = NEW_ARRAY(byte_range, count);
    EACH (target, &rendering->targets) {
        if (target->message < 0)
            continue;
        byte_range *slice = &slices[target->message];
        *slice = (byte_range){slice->end ? slice->start : target->bytes.start, target->bytes.end};
    }
    return slices;
}

static bool add_row(job *self, const chat_rendering *rendering, const bool *wanted, bool adds_end, error *err) {
    const chat_format *format = self->format;
    PUSH(&self->out->rows, (chat_row){0});
    chat_row *row = &self->out->rows.items[self->out->rows.count - 1];
    if (rendering->whole.text.count)
        buffer_append(&self->out->text, rendering->whole.text.items, rendering->whole.text.count);
    if (!chat_encode_rendering(self->template, self->encoder, rendering, wanted, &row->ids, &row->targets, err))
        return false;
    if (!adds_end)
        return true;
    const int32_t end = format->closing_id >= 0 ? format->closing_id : tokenizer_end_id(chat_tokenizer(self->template));
    size_t kept = row->targets.count; /* white space may follow the turn */
    while (kept && !row->targets.items[kept - 1])
        kept--;
    if (kept)
        row->ids.count = row->targets.count = kept;
    PUSH(&row->ids, end);
    PUSH(&row->targets, true);
    return end >= 0 || fail(err, ERR_INPUT, "%s ends a turn with nothing, and the tokenizer names no end-of-text token",
                            format->name);
}

static bool lacks_last_end(const chat_format *format) {
    return format->closes_late || !format->closing.count;
}

/* Mistral writes the system prompt only into a chat that ends with a question. The row is then that prompt, with the
 * answer's bytes after it. */
static bool add_row_from_prompt(job *self, size_t index, text_slice answer, error *err) {
    json_t *messages = chat_first_messages(self->chat.messages, index);
    const chat_input chat = chat_with_messages(&self->chat, messages);
    chat_rendering prompt = {0};
    size_t *ends = NEW_ARRAY(size_t, index + 1);
    bool ok = chat_render(self->format, &chat, index, true, &prompt.whole, err) &&
              chat_find_targets(self->format, &chat, &prompt, err);
    if (ok)
        find_context(self, &chat, &prompt, true, ends, err);
    ok = ok && ends[index] != CHAT_ABSENT;
    if (ok) {
        buffer *text = &prompt.whole.text;
        prompt.targets.count = 0;
        PUSH(&prompt.targets, (chat_target){{text->count, text->count + answer.size}, (int64_t)index});
        buffer_append(text, answer.text, answer.size);
        ok = add_row(self, &prompt, NULL, lacks_last_end(self->format), err);
    }
    self->pending[index] = false;
    free(ends);
    chat_rendering_free(&prompt);
    json_decref(messages);
    return ok;
}

/* Generation blocks that cannot be traced to their messages are learned together, or not at all. */
static bool add_untraced_row(job *self, const chat_input *chat, const chat_rendering *rendering, error *err) {
    for (size_t i = 0; i < json_array_size(chat->messages); i++) {
        if (!chat_is_assistant(chat, i))
            continue;
        const char *lack = chat_turn_lack(self->format, chat, rendering, i, true);
        if (lack)
            return refuse_lack(self, lack, i, err);
        if (!self->pending[i])
            return fail(err, ERR_INPUT,
                        "the chat template joins or drops turns, so those that are only context cannot be told apart");
        self->pending[i] = false;
    }
    return add_row(self, rendering, NULL, false, err);
}

/* Makes a row that learns each pending turn which the rendering has whole, after all of its context. A pending turn
 * that is the last has no other rendering to wait for. */
static bool learn_from(job *self, const chat_input *chat, const chat_rendering *rendering, const size_t *context_ends,
                       error *err) {
    const size_t count = json_array_size(chat->messages), last = count - 1;
    byte_range *slices = targets_by_message(rendering, count);
    bool *wanted = NEW_ARRAY(bool, count), any = false, ok = true;
    const char *lack = NULL;
    for (size_t i = 0; i < count; i++) {
        wanted[i] = !chat_is_assistant(chat, i); /* a block around another's turn is the template's choice */
        if (!self->pending[i])
            continue;
        lack = chat_turn_lack(self->format, chat, rendering, i, true);
        lack = lack || slices[i].end || !self->format->closing.count ? lack : "the whole";
        wanted[i] = !lack && context_ends[i] <= slices[i].start && (i == last || self->format->closing.count);
        self->pending[i] = !wanted[i];
        any |= wanted[i];
    }
    if (self->pending[last] && (lack || !last))
        ok = lack ? refuse_lack(self, lack, last, err) : refuse_tools(self, err);
    else if (self->pending[last])
        ok = add_row_from_prompt(
            self, last, slice_cut(slice_of(&rendering->whole.text), slices[last].start, slices[last].end), err);
    else if (any && context_ends[count] == CHAT_ABSENT)
        ok = false;
    ok = ok && (!any || add_row(self, rendering, wanted,
                                self->learned[last] && wanted[last] && lacks_last_end(self->format), err));
    free(wanted);
    free(slices);
    return ok;
}

/* The last place within the range at which `first` is followed by `second`; or an empty range at 0. */
static byte_range find_last(text_slice text, byte_range within, text_slice first, text_slice second) {
    const size_t size = first.size + second.size;
    for (size_t end = within.end; size && end >= within.start + size; end--)
        if (slice_has_at(text, end - size, first) && slice_has_at(text, end - second.size, second))
            return (byte_range){end - size, end};
    return (byte_range){0};
}

/* With the marks around it, where they are known. The model writes the opening of the first result, and stops. */
static byte_range find_result(const chat_format *format, text_slice text, byte_range within, text_slice result,
                              bool is_first) {
    byte_range found = find_last(text, within, result, slice_of(&format->result_closing));
    const byte_range opening =
        find_last(text, (byte_range){within.start, found.start}, slice_of(&format->result_opening), SLICE(""));
    if (opening.end)
        found.start = is_first ? opening.end : opening.start;
    return found;
}

/* Some templates look ahead, and write a tool's result within the turn that called it. The model does not write that.
 */
static void leave_out_results(const chat_format *format, const chat_input *chat, chat_rendering *rendering) {
    const text_slice whole = slice_of(&rendering->whole.text);
    for (size_t t = 0; t < rendering->targets.count; t++) {
        const chat_target turn = rendering->targets.items[t];
        size_t index = (size_t)turn.message + 1;
        while (text_equal(json_get_text(json_array_get(chat->messages, index), "role"), "tool"))
            index++;
        for (size_t end = turn.bytes.end; turn.message >= 0 && --index > (size_t)turn.message;) {
            const text_slice result = content_of(json_array_get(chat->messages, index));
            if (rendering->turns[index].end > rendering->turns[turn.message].end ||
                !(result.size + format->result_closing.count))
                continue;
            const byte_range found = find_result(format, whole, (byte_range){turn.bytes.start, end}, result,
                                                 index == (size_t)turn.message + 1);
            if (!found.end)
                break;
            PUSH(&rendering->targets, turn);
            chat_target *before = &rendering->targets.items[t];
            memmove(before + 1, before, (rendering->targets.count - 1 - t) * sizeof *before);
            before[1].bytes.start = found.end;
            before[0].bytes.end = end = found.start;
        }
        while (t + 1 < rendering->targets.count && rendering->targets.items[t + 1].message == turn.message)
            t++;
    }
}

static bool learn_from_first(job *self, size_t count, error *err) {
    json_t *messages = chat_first_messages(self->chat.messages, count);
    const chat_input chat = chat_with_messages(&self->chat, messages);
    chat_rendering rendering = {0};
    size_t *context_ends = NEW_ARRAY(size_t, count + 1);
    bool ok = render(self, &chat, self->pending[count - 1] && self->format->places.strips_reasoning, &rendering, err);
    bool is_traced = true;
    EACH (target, &rendering.targets)
        is_traced &= target->message >= 0;
    if (ok && !rendering.has_blocks)
        leave_out_results(self->format, &chat, &rendering);
    if (ok) {
        find_context(self, &chat, &rendering, false, context_ends, err);
        ok = is_traced ? learn_from(self, &chat, &rendering, context_ends, err)
                       : context_ends[count] != CHAT_ABSENT && add_untraced_row(self, &chat, &rendering, err);
    }
    free(context_ends);
    chat_rendering_free(&rendering);
    json_decref(messages);
    return ok;
}

bool chat_rows_make(const chat_template *template, token_encoder *encoder, const chat_input *chat, const bool *learned,
                    chat_rows *out, error *err) {
    const chat_format *format = chat_choose_format(template, chat, err);
    if (!format)
        return false;
    const size_t all = json_array_size(chat->messages);
    json_t *bare = without_special_tokens(format, chat->messages);
    bool *pending = memcpy(NEW_ARRAY(bool, all), learned, all);
    job self = {template, format, encoder, chat_with_messages(chat, bare), learned, pending, out};
    /* Where only a last answer teaches the model to stop, the row ends with one. */
    bool ok = (format->earlier_closing.count && !learned[all - 1]) || learn_from_first(&self, all, err);
    out->lacks_last_turns = !out->rows.count;
    for (size_t count = all - 1; ok && count; count--)
        ok = !self.pending[count - 1] || learn_from_first(&self, count, err);
    for (size_t i = 0; i < out->rows.count / 2; i++) {
        const chat_row first = out->rows.items[i];
        out->rows.items[i] = out->rows.items[out->rows.count - 1 - i];
        out->rows.items[out->rows.count - 1 - i] = first;
    }
    free(self.pending);
    json_decref(bare);
    return ok;
}

void chat_rows_free(chat_rows *self) {
    EACH (row, &self->rows) {
        free(row->ids.items);
        free(row->targets.items);
    }
    free(self->rows.items);
    free(self->text.items);
}

/* Only special tokens count, since a prompt may end in plain words such as "Assistant:" and mean them as text. */
bool chat_prompt_is_rendered(const chat_template *template, const json_t *prompt) {
    text_slice text = {json_string_value(prompt), json_string_length(prompt)};
    text_slice ending = slice_of(&chat_plain_format(template)->prompt_ending);
    if (!ending.size || !strpbrk(ending.text, "<["))
        return false;
    text.size = slice_trimmed_size(text);
    ending.size = slice_trimmed_size(ending);
    return slice_ends_with(text, slice_cut(ending, slice_skip_spaces(ending, 0), ending.size));
}

bool chat_rows_of_rendered(const chat_template *template, token_encoder *encoder, const json_t *prompt,
                           const json_t *answer, chat_rows *out, error *err) {
    const chat_format *format = chat_plain_format(template);
    const text_slice begin = special_token(format, "bos_token");
    const text_slice asked = {json_string_value(prompt), json_string_length(prompt)};
    const text_slice said = without_end(format, (text_slice){json_string_value(answer), json_string_length(answer)});
    chat_rendering rendering = {0};
    buffer *text = &rendering.whole.text;
    if (format->writes_begin && !slice_has_at(asked, 0, begin))
        buffer_append(text, begin.text, begin.size);
    buffer_append(text, asked.text, asked.size);
    const size_t start = text->count;
    buffer_append(text, said.text, said.size);
    if (format->closing.count)
        buffer_append(text, format->closing.items, format->closing.count);
    PUSH(&rendering.targets, (chat_target){{start, text->count}, -1});
    job self = {template, format, encoder, .out = out};
    bool ok = add_row(&self, &rendering, NULL, !format->closing.count, err);
    chat_rendering_free(&rendering);
    return ok;
}
