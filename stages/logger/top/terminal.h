/* A full-screen view on standard output. It leaves the terminal as it found it, also on a signal and on Ctrl-Z. */
#pragma once

#include <termios.h>

#include "base/system/frame.h"

typedef struct {
    int signals;
    bool reads_keys;
    struct termios found;
    text_list shown;
} terminal;

/* What standard output can show, under the user's locale. */
frame_style terminal_style(void);

terminal terminal_open(void);
void terminal_close(terminal *self);
/* Writes only the rows that have changed, all at once, so that nothing flickers. Frees the frame. */
void terminal_show(terminal *self, frame *next);
/* Waits that long, or until the screen must be drawn anew. False when the user quits or the terminal is gone. */
bool terminal_wait(terminal *self, double seconds);
