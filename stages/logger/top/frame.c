#include "frame.h"

#include <stdarg.h>
#include <utf8proc.h>

/* Only the terminal's own colours, which its user has chosen to be readable on its background. */
static const char *const codes[] = {[INK_BOLD] = "1",  [INK_FAINT] = "2",    [INK_ACCENT] = "36",
                                    [INK_GOOD] = "32", [INK_WARNING] = "33", [INK_BAD] = "31"};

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

void frame_free(frame *self) {
    text_list_free(&self->rows);
    free(self->row.items);
    self->row = (buffer){0};
}
