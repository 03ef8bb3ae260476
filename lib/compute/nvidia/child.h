/* Asking a question in another process, for code that may hang, crash or leave a library loaded. */
#pragma once

#include "base/text.h"

/* Runs `body` in a forked child, in the root folder and with no input, and appends what it prints to `output`, unless
 * that is NULL. A child that fails has printed what it has. One that is killed, or takes a minute, ends this process
 * with `what` in the message, since going on would make the answer depend on timing. */
void child_ask(const char *what, void (*body)(void *context), void *context, buffer *output);

/* The same for a program, given by its whole path and followed by its arguments and NULL. Returns its lines. */
text_list child_lines(const char *const *command);
