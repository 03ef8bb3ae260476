/* Reads the user's lines: on a terminal with editing and history, by libedit, and elsewhere as they come. A process has
 * one. */
#pragma once

#include "base/memory.h"

typedef enum { LINE_READ, LINE_INTERRUPTED, LINE_ENDED } line_outcome;

/* Returns whether it reads from a terminal. If so, Ctrl-C no longer ends the process. */
bool line_editor_open(void);
void line_editor_close(void);

/* Replaces `out` by the next line, without its ending. Only a terminal shows the prompt. */
line_outcome line_editor_read(const char *prompt, buffer *out);
/* Whether Ctrl-C was pressed since the last line was asked for. */
bool line_editor_was_interrupted(void);
