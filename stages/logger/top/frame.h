/* Rows of styled text for a terminal. Whatever is put in is made printable and cut to the width. */
#pragma once

#include "base/text.h"

typedef enum { INK_PLAIN, INK_BOLD, INK_FAINT, INK_ACCENT, INK_GOOD, INK_WARNING, INK_BAD } ink;

typedef struct {
    int columns;
    bool colours, unicode; /* without Unicode, any other character than ASCII's is a question mark */
} frame_style;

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
/* Puts spaces up to that column. */
void frame_move(frame *self, int column);
void frame_end_row(frame *self);
/* Moves the rows of `other` to the end, and frees it. */
void frame_take(frame *self, frame *other);
void frame_free(frame *self);

/* The columns that the text would take. */
int frame_width(const frame *self, const char *text);

static inline const char *frame_glyph(const frame *self, const char *unicode, const char *ascii) {
    return self->style.unicode ? unicode : ascii;
}
