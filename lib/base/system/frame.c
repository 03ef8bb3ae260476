#include "base/system/frame.h"

#include <stdarg.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/system/terminal_size.h"

/* Only the terminal's own colours, which its user has chosen to be readable on its background. */
static const char *const codes[] = {[INK_BOLD] = "1",  [INK_FAINT] = "2",    [INK_ACCENT] = "36",
                                    [INK_GOOD] = "32", [INK_WARNING] = "33", [INK_BAD] = "31"};

bool terminal_is_capable(void) {
    return isatty(STDOUT_FILENO) && !text_equal(getenv("TERM"), "dumb");
}

frame_style frame_style_of_output(void) {
    const char *no_colour = getenv("NO_COLOR"), *columns = getenv("COLUMNS");
    const long wanted = columns ? strtol(columns, NULL, 10) : 0;
    const terminal_size size = isatty(STDOUT_FILENO)
                                   ? terminal_size_of(STDOUT_FILENO)
                                   : (terminal_size){.columns = wanted > 0 && wanted <= 1000 ? (int)wanted : 100};
    /* The last column stays free: after writing to it, terminals differ in what clearing the rest of the row does. */
    return (frame_style){.columns = MAX(MIN(size.columns, 1000) - 1, 1),
                         .rows = MIN(size.rows, 500),
                         .colours = terminal_is_capable() && !(no_colour && *no_colour),
                         .unicode = true};
}

/* The size in bytes of as much of the printable `text` as fits in `room` columns. */
static size_t fit(const frame *self, const char *text, int room, int *width) {
    size_t at = 0;
    for (*width = 0; text[at];) {
        int32_t code;
        utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)text + at, -1, &code);
        int own = self->style.unicode ? utf8proc_charwidth(code) : 1;
        if (*width + own > room)
            break;
        *width += own;
        at += (size_t)size;
    }
    return at;
}

int frame_width(const frame *self, const char *text) {
    char *safe = text_printable(text, strlen(text), false);
    int width;
    fit(self, safe, INT32_MAX - 2, &width);
    free(safe);
    return width;
}

static void append(frame *self, ink colour, const char *text, size_t size, int width) {
    bool coloured = self->style.colours && colour != INK_PLAIN && size;
    if (coloured)
        buffer_print(&self->row, "\033[%sm", codes[colour]);
    for (size_t i = 0; i < size; i++) {
        unsigned char byte = (unsigned char)text[i];
        if (byte < 0x80 || self->style.unicode)
            buffer_append(&self->row, text + i, 1);
        else if (byte >= 0xc0) /* once for each character */
            buffer_append(&self->row, "?", 1);
    }
    if (coloured)
        buffer_print(&self->row, "\033[m");
    self->column += width;
}

void frame_put(frame *self, ink colour, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    char *safe = text_printable(text, strlen(text), false);
    int room = self->style.columns - self->column, width;
    size_t size = fit(self, safe, room, &width);
    bool cut = safe[size] && room > 0;
    if (cut)
        size = fit(self, safe, room - 1, &width);
    append(self, colour, safe, size, width);
    if (cut) {
        const char *mark = frame_glyph(self, "…", "~");
        append(self, INK_FAINT, mark, strlen(mark), room - width);
    }
    free(safe);
}

void frame_put_wrapped(frame *self, ink colour, const char *text, int most_rows) {
    char *safe = text_printable(text, strlen(text), false), *rest = safe;
    for (int row = 1, width; row < most_rows; row++) {
        size_t size = fit(self, rest, self->style.columns - self->column, &width), end = size;
        if (!rest[size] || !size)
            break;
        while (end && rest[end] != ' ')
            end--;
        end = end ? end : size;
        frame_put(self, colour, "%.*s", (int)end, rest);
        frame_end_row(self);
        rest += end + strspn(rest + end, " ");
    }
    frame_put(self, colour, "%s", rest);
    frame_end_row(self);
    free(safe);
}

/* Where to end a row of which `size` bytes fit. Two spaces part the fields of a line, so they are the best place. */
static size_t find_break(const char *text, size_t size) {
    for (size_t end = size; end > size / 2; end--)
        if (text[end] == ' ' && text[end - 1] == ' ')
            return end - 1;
    size_t space = size, slash = size;
    while (space && text[space] != ' ')
        space--;
    while (slash && text[slash - 1] != '/')
        slash--;
    const bool word_fits_a_row = space && strcspn(text + space + 1, " ") <= size;
    return word_fits_a_row ? space : slash > space + 1 ? slash : size;
}

void frame_put_hanging(frame *self, ink colour, const char *text, const char *margin) {
    char *safe = text_printable(text, strlen(text), false);
    const bool has_room = frame_width(self, margin) + 8 <= self->style.columns;
    for (const char *rest = safe;;) {
        int width;
        size_t size = fit(self, rest, self->style.columns - self->column, &width);
        if (!size && !self->column && *rest) /* a character that is wider than the terminal */
            size = fit(self, rest, 2, &width);
        const size_t end = rest[size] ? find_break(rest, size) : size;
        append(self, colour, rest, end, 0);
        frame_end_row(self);
        rest += end + strspn(rest + end, " ");
        if (!*rest)
            break;
        frame_put(self, INK_FAINT, "%s", has_room ? margin : "");
    }
    free(safe);
}

void frame_move(frame *self, int column) {
    while (self->column < MIN(column, self->style.columns))
        append(self, INK_PLAIN, " ", 1, 1);
}

void frame_end_row(frame *self) {
    while (self->row.count && self->row.items[self->row.count - 1] == ' ')
        self->row.items[--self->row.count] = '\0';
    PUSH(&self->rows, text_copy(self->row.count ? self->row.items : ""));
    self->row.count = 0;
    self->column = 0;
}

void frame_take(frame *self, frame *other) {
    EACH (row, &other->rows)
        PUSH(&self->rows, *row);
    other->rows.count = 0;
    frame_free(other);
}

void frame_print(frame *self, FILE *to) {
    EACH (row, &self->rows)
        fprintf(to, "%s\n", *row);
    frame_free(self);
}

void frame_print_line(FILE *to, ink colour, const char *text, const char *margin) {
    if (!isatty(fileno(to))) {
        text_print_line(to, "%s", text);
        return;
    }
    frame out = {.style = frame_style_of_output()};
    out.style.columns = MAX(terminal_size_of(fileno(to)).columns - 1, 1);
    frame_put_hanging(&out, colour, text, margin);
    frame_print(&out, to);
}

void frame_free(frame *self) {
    text_list_free(&self->rows);
    free(self->row.items);
    self->row = (buffer){0};
}
