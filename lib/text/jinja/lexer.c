#include "text/jinja/lexer.h"

#include <ctype.h>

#include "base/text.h"

typedef struct {
    jinja_run *run;
    text_slice source;
    size_t at;
    lexeme_list *out;
} lexer;

static int peek(const lexer *self, size_t ahead) {
    return self->at + ahead < self->source.size ? (unsigned char)self->source.text[self->at + ahead] : 0;
}

static void move_to(lexer *self, size_t end) {
    for (; self->at < end; self->at++)
        self->run->line += self->source.text[self->at] == '\n';
}

static bool take(lexer *self, const char *text) {
    bool found = slice_has_at(self->source, self->at, slice_from(text));
    if (found)
        move_to(self, self->at + strlen(text));
    return found;
}

static void skip_spaces(lexer *self) {
    move_to(self, slice_skip_spaces(self->source, self->at));
}

/* The size of the source when there is none. */
static size_t find(const lexer *self, size_t from, const char *text) {
    const char *found = memmem(self->source.text + from, self->source.size - from, text, strlen(text));
    return found ? (size_t)(found - self->source.text) : self->source.size;
}

static void add(lexer *self, lexeme_kind kind, text_slice text) {
    PUSH(self->out, (jinja_lexeme){kind, self->run->line, text});
}

static void add_next(lexer *self, lexeme_kind kind, size_t size) {
    add(self, kind, slice_cut(self->source, self->at, self->at + size));
    move_to(self, self->at + size);
}

/* An escape that gives a character by its number, with from `least` to `most` digits. */
static void read_numbered(lexer *self, int base, size_t least, size_t most, buffer *out) {
    char digits[9] = {0};
    size_t count = 0;
    for (; count < most && (base == 16 ? isxdigit(peek(self, 0)) : peek(self, 0) >= '0' && peek(self, 0) <= '7');
         count++)
        digits[count] = self->source.text[self->at++];
    long code = strtol(digits, NULL, base);
    if (count < least || code > 0x10ffff || (code >= 0xd800 && code < 0xe000))
        jinja_fail(self->run, "an escape in a string names no character");
    else
        unicode_append(out, (int32_t)code);
}

static void read_escape(lexer *self, buffer *out) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    int letter = peek(self, 0);
    const char *known = letter ? strchr(letters, letter) : NULL;
    if (known) {
        buffer_append(out, &meanings[known - letters], 1);
        self->at++;
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
        size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        self->at++;
        read_numbered(self, 16, digits, digits, out);
    } else if (letter >= '0' && letter <= '7') {
        read_numbered(self, 8, 1, 3, out);
    } else if (letter == 'N' || letter >= 0x80) {
        jinja_fail(self->run, "a backslash before N or a character beyond ASCII is not supported");
    } else if (!take(self, "\n")) {
        buffer_append(out, "\\", 1);
    }
}

static void read_string(lexer *self) {
    char quote[] = {self->source.text[self->at++], '\0'};
    int line = self->run->line;
    buffer text = {0};
    while (!self->run->failed && !take(self, quote)) {
        if (self->at == self->source.size) {
            self->run->line = line;
            jinja_fail(self->run, "a string is not closed");
        } else if (take(self, "\\")) {
            read_escape(self, &text);
        } else {
            buffer_append(&text, self->source.text + self->at, 1);
            move_to(self, self->at + 1);
        }
    }
    PUSH(self->out, (jinja_lexeme){LEXEME_STRING, line, jinja_keep(self->run, slice_of(&text))});
    free(text.items);
}

static size_t digits_end(const lexer *self, size_t ahead) {
    while (isdigit(peek(self, ahead)) || (peek(self, ahead) == '_' && isdigit(peek(self, ahead + 1))))
        ahead++;
    return ahead;
}

/* After a dot a number is whole, so that pairs.0.1 is two look-ups. */
static void read_number(lexer *self) {
    size_t whole = digits_end(self, 0), size = whole;
    if (self->source.text[self->at - 1] != '.') {
        if (peek(self, size) == '.' && isdigit(peek(self, size + 1)))
            size = digits_end(self, size + 1);
        size_t exponent = size + 1 + (peek(self, size + 1) == '+' || peek(self, size + 1) == '-');
        if (tolower(peek(self, size)) == 'e' && isdigit(peek(self, exponent)))
            size = digits_end(self, exponent);
    }
    add_next(self, size == whole ? LEXEME_INTEGER : LEXEME_REAL, size);
}

static void read_word(lexer *self) {
    size_t size = 0;
    while (isalnum(peek(self, size)) || peek(self, size) == '_')
        size++;
    add_next(self, LEXEME_WORD, size);
}

static void read_sign(lexer *self, int *brackets) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    int first = peek(self, 0);
    size_t size = first && strchr("+-*/%~[](){}<>=.:|,", first);
    for (size_t i = 0; i < COUNT(pairs); i++)
        if (slice_has_at(self->source, self->at, slice_from(pairs[i])))
            size = 2;
    if (!size) {
        size_t end = self->at;
        unicode_next(self->source.text, &end);
        jinja_fail(self->run, "unexpected character `%.*s`", SHOWN(slice_cut(self->source, self->at, end)));
        return;
    }
    *brackets += (strchr("([{", first) != NULL) - (strchr(")]}", first) != NULL);
    add_next(self, LEXEME_SIGN, size);
}

/* Takes the end of a tag or a comment, "%}" or "#}", or that of an output, and the white space that goes with it. */
static bool take_close(lexer *self, const char *close) {
    bool is_block = close[0] != '}';
    int sign = peek(self, 0);
    bool has_sign = sign == '-' || (sign == '+' && is_block);
    if (!slice_has_at(self->source, self->at + has_sign, slice_from(close)))
        return false;
    self->at += has_sign + strlen(close);
    if (sign == '-')
        skip_spaces(self);
    else if (is_block && !has_sign)
        take(self, "\n");
    return true;
}

static void read_code(lexer *self, lexeme_kind kind, const char *close) {
    int line = self->run->line, brackets = 0;
    add(self, kind, kind == LEXEME_TAG ? SLICE("{%") : SLICE("{{"));
    for (skip_spaces(self); !self->run->failed; skip_spaces(self)) {
        jinja_lexeme closing = {LEXEME_CLOSE, self->run->line, slice_from(close)};
        int first = peek(self, 0);
        if (brackets <= 0 && take_close(self, close)) {
            PUSH(self->out, closing);
            return;
        }
        if (self->at == self->source.size) {
            self->run->line = line;
            jinja_fail(self->run, "%s is missing", brackets > 0 ? "a closing bracket" : close);
        } else if (first == '"' || first == '\'') {
            read_string(self);
        } else if (isdigit(first)) {
            read_number(self);
        } else if (isalpha(first) || first == '_') {
            read_word(self);
        } else {
            read_sign(self, &brackets);
        }
    }
}

static void skip_comment(lexer *self) {
    size_t close = find(self, self->at, "#}");
    if (close == self->source.size) {
        jinja_fail(self->run, "a comment is not closed");
        return;
    }
    move_to(self,
            close - (close > self->at && (self->source.text[close - 1] == '-' || self->source.text[close - 1] == '+')));
    take_close(self, "#}");
}

/* Adds the text up to the opening at `open`, less the white space that this takes, and moves past the opening. */
static void read_text(lexer *self, size_t open) {
    const char *source = self->source.text;
    text_slice text = slice_cut(self->source, self->at, open);
    int sign = open + 2 < self->source.size ? source[open + 2] : 0;
    if (sign == '-') {
        text.size = slice_trimmed_size(text);
    } else if (sign != '+' && open < self->source.size && source[open + 1] != '{') {
        size_t line_start = open;
        while (line_start > self->at && source[line_start - 1] != '\n')
            line_start--;
        if ((line_start == 0 || source[line_start - 1] == '\n') && slice_skip_spaces(self->source, line_start) == open)
            text.size = line_start - self->at;
    }
    if (text.size)
        add(self, LEXEME_TEXT, text);
    move_to(self, MIN(open + 2 + (sign == '-' || sign == '+'), self->source.size));
}

/* Where the tag's closing starts if the tag holds only `word` from `at` on; else 0. */
static size_t lone_word_end(const lexer *self, size_t at, const char *word) {
    at = slice_skip_spaces(self->source, at);
    if (!slice_has_at(self->source, at, slice_from(word)))
        return 0;
    at = slice_skip_spaces(self->source, at + strlen(word));
    bool has_sign = slice_has_at(self->source, at, SLICE("-")) || slice_has_at(self->source, at, SLICE("+"));
    return slice_has_at(self->source, at + has_sign, SLICE("%}")) ? at : 0;
}

static void read_raw(lexer *self) {
    move_to(self, lone_word_end(self, self->at, "raw"));
    if (!take(self, "%}")) /* trim_blocks passes this tag by */
        take_close(self, "%}");
    for (size_t open = find(self, self->at, "{%"); open + 2 < self->source.size; open = find(self, open + 2, "{%")) {
        char sign = self->source.text[open + 2];
        size_t close = lone_word_end(self, open + 2 + (sign == '-' || sign == '+'), "endraw");
        if (close) {
            read_text(self, open);
            move_to(self, close);
            take_close(self, "%}");
            return;
        }
    }
    jinja_fail(self->run, "`endraw` is missing");
}

static size_t next_opening(const lexer *self) {
    size_t open = find(self, self->at, "{");
    for (; open + 1 < self->source.size; open = find(self, open + 1, "{")) {
        char second = self->source.text[open + 1];
        if (second == '{' || second == '%' || second == '#')
            return open;
    }
    return self->source.size;
}

/* Jinja reads every line ending as LF, and drops the last. */
static text_slice with_plain_lines(jinja_run *run, text_slice source) {
    char *text = jinja_allocate(run, source.size);
    size_t size = 0;
    for (size_t at = 0; at < source.size; at++)
        if (!slice_has_at(source, at, SLICE("\r\n")))
            text[size++] = (char)(source.text[at] == '\r' ? '\n' : source.text[at]);
    return (text_slice){text, size - (size && text[size - 1] == '\n')};
}

void jinja_lex(jinja_run *run, text_slice source, lexeme_list *out) {
    lexer self = {.run = run, .source = with_plain_lines(run, source), .out = out};
    size_t valid = text_valid_utf8(self.source.text, self.source.size);
    if (valid < self.source.size) {
        move_to(&self, valid);
        jinja_fail(run, "the text is not valid UTF-8");
    }
    while (!run->failed && self.at < self.source.size) {
        size_t open = next_opening(&self);
        read_text(&self, open);
        if (open == self.source.size)
            break;
        if (self.source.text[open + 1] == '#')
            skip_comment(&self);
        else if (self.source.text[open + 1] == '{')
            read_code(&self, LEXEME_OUTPUT, "}}");
        else if (lone_word_end(&self, self.at, "raw"))
            read_raw(&self);
        else
            read_code(&self, LEXEME_TAG, "%}");
    }
    add(&self, LEXEME_END, SLICE(""));
}
