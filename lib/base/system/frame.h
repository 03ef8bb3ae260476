/* Rows of styled text for a terminal. Whatever is put in is made printable and cut to the width. */
#pragma once

#include "base/text.h"

typedef enum { INK_PLAIN, INK_BOLD, INK_FAINT, INK_ACCENT, INK_GOOD, INK_WARNING, INK_BAD } ink;

typedef struct {
    int columns, rows;
    bool colours, unicode; /* without Unicode, any other character than ASCII's is a question mark */
} frame_style;

/* Whether standard output is a terminal that can move its cursor. */
bool terminal_is_capable(void);
/* What standard output can show, taken to speak UTF-8. NO_COLOR turns the colours off. If it is no terminal, it has no
 * colours and no `rows`, and is COLUMNS wide. */
frame_style frame_style_of_output(void);

/* Ready when zeroed, but for its style. */
typedef struct {
    frame_style style;
    text_list rows; /* those that are ended */
    buffer row;
    int column;
} frame;

void frame_put(frame *self, ink colour, const char *format, ...) PRINTF_LIKE(3);
/* Puts words over at most `most_rows` rows, and ends the last. */
void frame_put_wrapped(frame *self, ink colour, const char *text, int most_rows);
/* Puts all of the text, and ends the last row. It breaks between words, and starts each further row with `margin`. */
void frame_put_hanging(frame *self, ink colour, const char *text, const char *margin);
/* Puts spaces up to that column. */
void frame_move(frame *self, int column);
void frame_end_row(frame *self);
/* Moves the rows of `other` to the end, and frees it. */
void frame_take(frame *self, frame *other);
void frame_free(frame *self);
/* Prints the rows, and frees the frame. */
void frame_print(frame *self, FILE *to);
/* As text_print_line, but on a terminal as frame_put_hanging. */
void frame_print_line(FILE *to, ink colour, const char *text, const char *margin);

/* The columns that the text would take. */
int frame_width(const frame *self, const char *text);

static inline const char *frame_glyph(const frame *self, const char *unicode, const char *ascii) {
    return self->style.unicode ? unicode : ascii;
}
