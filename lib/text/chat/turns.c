#include "text/chat/turns.h"

#include "base/text.h"
#include "text/slices.h"

enum { SOUGHT_HEADER_BYTES = 64 };

json_t *chat_first_messages(const json_t *messages, size_t count) {
    json_t *first = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append(first, json_array_get(messages, i));
    return first;
}

bool chat_render(const chat_format *self, const chat_input *chat, size_t count, bool prompts, jinja_output *out,
                 error *err) {
    json_t *first = count < json_array_size(chat->messages) ? chat_first_messages(chat->messages, count) : NULL, *token;
    const json_t *messages = first ? first : chat->messages;
    VECTOR(jinja_variable) variables = {0};
    PUSH(&variables, (jinja_variable){"messages", messages});
    PUSH(&variables, (jinja_variable){"tools", chat->tools});
    PUSH(&variables, (jinja_variable){"documents", NULL});
    PUSH(&variables, (jinja_variable){"add_generation_prompt", json_boolean(prompts)});
    const char *name;
    json_object_foreach ((json_t *)self->special_tokens, name, token)
        PUSH(&variables, (jinja_variable){name, token});
    json_object_foreach ((json_t *)chat->variables, name, token) /* last, so that they override */
        PUSH(&variables, (jinja_variable){name, token});
    jinja_request request = {variables.items, variables.count, messages, chat->unix_seconds};
    bool ok = jinja_render(self->template, &request, out, err);
    free(variables.items);
    json_decref(first);
    return ok;
}

static text_slice text_in(const jinja_output *whole, byte_range range) {
    return slice_cut(slice_of(&whole->text), range.start, range.end);
}

/* In whole characters. */
static size_t shared_start(const jinja_output *a, const jinja_output *b) {
    size_t size = 0;
    while (size < MIN(a->text.count, b->text.count) && a->text.items[size] == b->text.items[size])
        size++;
    while (size && unicode_is_trail(a->text.items[size]))
        size--;
    return size;
}

/* For each message, the longest loop iteration over it that wrote more than white space. Templates also loop only to
 * look ahead. */
static byte_range *longest_passes(const chat_input *chat, const jinja_output *whole) {
    byte_range *passes = NEW_ARRAY(byte_range, json_array_size(chat->messages));
    EACH (region, &whole->regions) {
        if (region->generation)
            continue;
        byte_range pass = {region->start, region->end}, *longest = &passes[region->item];
        if (pass.end - pass.start > longest->end - longest->start && slice_trimmed_size(text_in(whole, pass)))
            *longest = pass;
    }
    return passes;
}

/* The end of the last closing in the range, or 0. */
static size_t last_closing(const chat_format *self, const jinja_output *whole, byte_range range) {
    text_slice closing = slice_of(&self->closing);
    for (size_t end = range.end; closing.size && end >= range.start + closing.size; end--)
        if (slice_has_at(slice_of(&whole->text), end - closing.size, closing))
            return end;
    return 0;
}

/* For a template that writes no turn straight from a loop over the messages: the turn is what the message adds to the
 * rendering. That holds only if the text before it stays as it was, but for a short ending such as an end-of-text. */
static bool find_added_text(const chat_format *self, const chat_input *chat, const jinja_output *whole, size_t index,
                            byte_range *turn, error *err) {
    jinja_output before = {0}, prompted = {0}, after = {0};
    bool ok = chat_render(self, chat, index, false, &before, err) &&
              chat_render(self, chat, index, true, &prompted, err) &&
              chat_render(self, chat, index + 1, false, &after, err);
    if (ok && !slice_equal(slice_of(&before.text), slice_of(&after.text))) {
        *turn = (byte_range){shared_start(&before, &prompted), shared_start(&after, whole)};
        ok = (shared_start(&prompted, whole) >= turn->start && turn->start <= turn->end &&
              (turn->end == after.text.count || last_closing(self, whole, *turn))) ||
             fail(err, ERR_INPUT, "%s rewrites earlier turns; put {%% generation %%} around the assistant's part",
                  self->name);
    }
    jinja_output_free(&before);
    jinja_output_free(&prompted);
    jinja_output_free(&after);
    return ok || wrap(err, "finding the text of message %zu", index + 1);
}

bool chat_find_turn(const chat_format *self, const chat_input *chat, const jinja_output *whole, size_t index,
                    byte_range *turn, error *err) {
    byte_range *passes = longest_passes(chat, whole);
    *turn = passes[index];
    free(passes);
    return turn->end || find_added_text(self, chat, whole, index, turn, err);
}

bool chat_find_header(const chat_format *self, const chat_input *chat, const jinja_output *whole, size_t index,
                      byte_range turn, buffer *header) {
    jinja_output prompted = {0};
    bool ok = index > 0 && chat_render(self, chat, index, true, &prompted, &(error){0});
    size_t start = turn.start;
    /* The text before the turn may differ: Mistral moves the system prompt and the tools to the last question. */
    if (ok && shared_start(&prompted, whole) < start) {
        ok = prompted.regions.count;
        start = ok ? prompted.regions.items[prompted.regions.count - 1].end : 0;
    }
    if (ok)
        buffer_append(header, prompted.text.items + start, prompted.text.count - start);
    jinja_output_free(&prompted);
    return ok;
}

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t';
}

/* How much of the turn the header accounts for, whatever the two do with white space. A header may go on where the turn
 * does not, to open a think block; it then counts up to its last whole mark or word that the turn has too. */
static size_t header_size(text_slice header, text_slice turn) {
    size_t in_header = 0, in_turn = 0, settled = 0;
    while (in_header < header.size && in_turn < turn.size) {
        char byte = header.text[in_header];
        if (byte == turn.text[in_turn]) {
            in_header++;
            in_turn++;
            if (is_blank(byte) || byte == '>' || byte == ']' || byte == ':')
                settled = in_turn;
        } else if (is_blank(byte)) {
            in_header++;
        } else if (is_blank(turn.text[in_turn])) {
            in_turn++;
        } else {
            break;
        }
    }
    return in_header == header.size ? in_turn : settled;
}

/* The pass over the first message may also write the BOS or a system prompt. The header is where most of it is. */
static size_t preamble_size(text_slice header, text_slice turn) {
    for (size_t size = MIN(header.size, SOUGHT_HEADER_BYTES); size >= 2; size--) {
        const char *found = memmem(turn.text, turn.size, header.text, size);
        if (found && header_size(header, slice_cut(turn, (size_t)(found - turn.text), turn.size)))
            return (size_t)(found - turn.text);
    }
    return 0;
}

/* The closing may come just after the range, from the next pass or from the end of the template. A turn without one
 * has an ending of its own, as a tool call may. gpt-oss ends an earlier answer with the token that also ends its
 * reasoning, and would not stop if it learnt to end an answer so. */
static size_t target_end(const chat_format *self, const jinja_output *whole, byte_range range, bool is_block) {
    text_slice text = slice_of(&whole->text), closing = slice_of(&self->closing);
    size_t inside = last_closing(self, whole, range), next = slice_skip_spaces(text, range.end);
    size_t trimmed = range.start + slice_trimmed_size(text_in(whole, range));
    if (slice_ends_with(slice_cut(text, range.start, trimmed), slice_of(&self->earlier_closing)))
        return trimmed - self->earlier_closing.count;
    if (closing.size && inside != trimmed && slice_has_at(text, next, closing))
        return next + closing.size;
    if (inside)
        return inside;
    return closing.size && !is_block ? trimmed : range.end;
}

bool chat_is_assistant(const chat_input *chat, size_t index) {
    return text_equal(json_get_text(json_array_get(chat->messages, index), "role"), "assistant");
}

/* Takes the header off each of the assistant's turns. The first that has a message before it shows the header. */
static void skip_headers(const chat_format *self, const chat_input *chat, const jinja_output *whole,
                         byte_range *turns) {
    size_t count = json_array_size(chat->messages), first = 1;
    while (first < count && !(chat_is_assistant(chat, first) && turns[first].end))
        first++;
    buffer own = {0};
    bool has_own =
        first < count && !self->header_is_fixed && chat_find_header(self, chat, whole, first, turns[first], &own);
    text_slice header = slice_of(has_own ? &own : &self->header);
    if (chat_is_assistant(chat, 0))
        turns[0].start += preamble_size(header, text_in(whole, turns[0]));
    for (size_t i = 0; i < count; i++) {
        if (!chat_is_assistant(chat, i))
            continue;
        size_t size = header_size(header, text_in(whole, turns[i]));
        buffer other = {0}; /* DeepSeek opens a turn in another way after a tool's result */
        if (!size && header.size && has_own && i > first && chat_find_header(self, chat, whole, i, turns[i], &other))
            size = header_size(slice_of(&other), text_in(whole, turns[i]));
        turns[i].start += size;
        free(other.items);
    }
    free(own.items);
}

static void add_target(const chat_format *self, chat_rendering *rendering, byte_range range, int64_t message) {
    if (range.end)
        PUSH(&rendering->targets,
             (chat_target){{range.start, target_end(self, &rendering->whole, range, rendering->has_blocks)}, message});
}

static int compare_starts(const void *a, const void *b) {
    const chat_target *left = a, *right = b;
    return (left->bytes.start > right->bytes.start) - (left->bytes.start < right->bytes.start);
}

static void put_in_order(chat_rendering *rendering) {
    if (rendering->targets.count)
        qsort(rendering->targets.items, rendering->targets.count, sizeof(chat_target), compare_starts);
    size_t kept = 0, end = 0;
    EACH (target, &rendering->targets) {
        if (target->bytes.end <= MAX(target->bytes.start, end))
            continue;
        target->bytes.start = MAX(target->bytes.start, end);
        end = target->bytes.end;
        rendering->targets.items[kept++] = *target;
    }
    rendering->targets.count = kept;
}

/* Blocks that no loop ties to a message are the assistant's turns in order, if there are as many. */
static void trace_blocks(const chat_input *chat, chat_rendering *rendering) {
    size_t count = json_array_size(chat->messages), answers = 0, untraced = 0;
    for (size_t i = 0; i < count; i++)
        answers += chat_is_assistant(chat, i);
    EACH (target, &rendering->targets)
        untraced += target->message < 0;
    if (untraced != answers || untraced != rendering->targets.count)
        return;
    for (size_t i = 0, next = 0; i < count; i++) {
        if (chat_is_assistant(chat, i)) {
            rendering->turns[i] = rendering->targets.items[next].bytes;
            rendering->targets.items[next++].message = (int64_t)i;
        }
    }
}

bool chat_find_targets(const chat_format *self, const chat_input *chat, chat_rendering *rendering, error *err) {
    const jinja_output *whole = &rendering->whole;
    size_t count = json_array_size(chat->messages);
    byte_range *turns = rendering->turns = longest_passes(chat, whole);
    EACH (region, &whole->regions)
        rendering->has_blocks |= region->generation;
    for (size_t i = 0; !rendering->has_blocks && i < count; i++)
        if (!turns[i].end && chat_is_assistant(chat, i) && !find_added_text(self, chat, whole, i, &turns[i], err))
            return false;
    skip_headers(self, chat, whole, turns);
    for (size_t i = 0; !rendering->has_blocks && i < count; i++)
        if (chat_is_assistant(chat, i))
            add_target(self, rendering, turns[i], (int64_t)i);
    EACH (region, &whole->regions) {
        size_t start = MAX(region->start, region->item < 0 ? 0 : turns[region->item].start);
        if (region->generation && start <= region->end)
            add_target(self, rendering, (byte_range){start, region->end}, region->item);
    }
    put_in_order(rendering);
    trace_blocks(chat, rendering);
    return true;
}

void chat_rendering_free(chat_rendering *rendering) {
    jinja_output_free(&rendering->whole);
    free(rendering->turns);
    free(rendering->targets.items);
}
