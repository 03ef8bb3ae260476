/* A full-screen view on standard output. It leaves the terminal as it found it, also on a signal and on Ctrl-Z. */
#pragma once

#include <termios.h>

#include "frame.h"

typedef struct {
    int signals;
    bool reads_keys;
    struct termios found;
    text_list shown;
} terminal;

/* Whether standard output is a terminal that can move its cursor. */
bool terminal_is_capable(void);
/* What standard output can show. `rows` is 0 if it is no terminal. */
frame_style terminal_style(int *rows);

terminal terminal_open(void);
void terminal_close(terminal *self);
/* Writes only the rows that have changed, all at once, so that nothing flickers. Frees the frame. */
void terminal_show(terminal *self, frame *next);
/* Waits that long, or until the screen must be drawn anew. False when the user quits or the terminal is gone. */
bool terminal_wait(terminal *self, double seconds);
