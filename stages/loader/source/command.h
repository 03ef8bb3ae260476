/* A shell command whose standard output is read line by line, without ever blocking. Only a pipe's worth is read ahead,
 * so a command that prints faster than its lines are taken waits. It stays in the loader's process group, shares its
 * standard error, and ignores the signals that a scheduler sends to a whole job. */
#pragma once

#include <sys/types.h>

#include "wire/stage.h"

/* How something that depends on the command stands. After SOURCE_LATER, wait; after SOURCE_BUSY, just ask again.
 * SOURCE_FAILED fills the error. */
typedef enum { SOURCE_READY, SOURCE_LATER, SOURCE_BUSY, SOURCE_ENDED, SOURCE_FAILED } source_state;

/* Set the first two fields, and zero the rest. */
typedef struct {
    const char *text;
    double patience_seconds;
    bool started, exited, output_ended;
    pid_t pid;
    int output, status;
    int64_t errors_offset; /* where its standard error starts in the loader's */
    buffer unread;
    size_t taken, searched; /* of `unread` */
    double silent_seconds;
} command;

/* Ends the command if it is running. The next line that is asked for starts it again. */
void command_rewind(command *self);
/* The line is valid until the next call. SOURCE_ENDED needs exit code 0. If the command was killed with SIGKILL, the
 * loader dies too, since a restart may mend that. */
source_state command_next_line(command *self, buffer *line, error *err);
bool command_has_failed(const command *self);
/* After SOURCE_LATER: sleeps until there may be more, or `watched` (or NULL) has a message. Once the command has been
 * silent for `patience_seconds`, the loader dies, as a frozen stage would. */
void command_wait(command *self, stage *owner, const port *watched);
