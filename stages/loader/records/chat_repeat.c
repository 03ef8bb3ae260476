#include "chat_repeat.h"

#include <ctype.h>

#include "field_paths.h"
#include "text/slices.h"

#define ROLE_WORDS "system|user|human|assistant|model|gpt|bot|instruction|input|context|response|output|question|answer"

enum { MARK_BYTES = 40, HEADING_BYTES = 30 };

static const char *const openings[] = {
    "Below is an instruction that describes a task",
    "paired with an input that provides further context",
    "Write a response that appropriately completes the request",
    "A chat between a curious user and an artificial intelligence assistant",
    "The assistant gives helpful, detailed, and polite answers to the user's questions",
    "You are a helpful assistant",
};

typedef VECTOR(text_slice) line_list;

/* By line, since a format puts a heading between the instruction and its input. */
static void add_lines(line_list *lines, const json_t *said) {
    for (text_slice rest = {json_string_value(said), json_string_length(said)}; rest.size;) {
        const char *end = memchr(rest.text, '\n', rest.size);
        const size_t size = end ? (size_t)(end - rest.text) : rest.size;
        const text_slice line = slice_trimmed(slice_cut(rest, 0, size));
        if (line.size)
            PUSH(lines, line);
        rest = slice_cut(rest, MIN(size + 1, rest.size), rest.size);
    }
}

/* Each of the following gives the bytes that it finds at the start of `rest`, or 0. */

static size_t mark_bytes(text_slice rest) {
    const bool is_square = *rest.text == '[';
    for (size_t at = 1; (is_square || *rest.text == '<') && at < MIN(rest.size, MARK_BYTES); at++) {
        const unsigned char next = (unsigned char)rest.text[at];
        if (next == (is_square ? ']' : '>'))
            return at + 1;
        if (is_square ? !isupper(next) && next != '/' && next != '_' : isspace(next))
            break;
    }
    return 0;
}

/* A role's name, one word and a colon, or a few words between # and a colon. */
static size_t heading_bytes(text_slice rest) {
    char words[HEADING_BYTES + 1] = "";
    size_t size = 0;
    for (; size < MIN(rest.size, HEADING_BYTES); size++) {
        const unsigned char next = (unsigned char)rest.text[size];
        if (!isalpha(next) && next < 0x80 && !(*rest.text == '#' && (next == '#' || next == ' ')))
            break;
        words[size] = (char)next;
    }
    return slice_has_at(rest, size, SLICE(":")) || field_is_among(words, ROLE_WORDS) ? size : 0;
}

static size_t format_bytes(text_slice rest) {
    for (size_t i = 0; i < COUNT(openings); i++)
        if (slice_has_at(rest, 0, slice_from(openings[i])))
            return strlen(openings[i]);
    const size_t size = MAX(mark_bytes(rest), heading_bytes(rest));
    return size ? size : isspace((unsigned char)*rest.text) || ispunct((unsigned char)*rest.text);
}

/* The line that is due, or else the longest one. `*due` moves past it. */
static size_t line_bytes(text_slice rest, const line_list *lines, size_t *due) {
    if (*due < lines->count && slice_has_at(rest, 0, lines->items[*due]))
        return lines->items[(*due)++].size;
    size_t longest = 0;
    for (size_t i = 0; !isspace((unsigned char)*rest.text) && i < lines->count; i++)
        if (lines->items[i].size > longest && slice_has_at(rest, 0, lines->items[i])) {
            longest = lines->items[i].size;
            *due = i + 1;
        }
    return longest;
}

bool chat_is_repeated_by(const json_t *messages, text_slice text) {
    line_list lines = {0};
    size_t index, due = 0;
    const json_t *message;
    json_array_foreach (messages, index, message)
        add_lines(&lines, json_object_get(message, "content"));
    bool repeats = lines.count;
    EACH (line, &lines)
        repeats = repeats && memmem(text.text, text.size, line->text, line->size);
    json_array_foreach (messages, index, message)
        add_lines(&lines, field_find(message, "reasoning_content|thinking|reasoning").value);
    while (repeats && text.size) {
        const size_t of_chat = line_bytes(text, &lines, &due), of_format = format_bytes(text);
        repeats = of_chat || of_format;
        text = slice_cut(text, MAX(of_chat, of_format), text.size);
    }
    free(lines.items);
    return repeats;
}
