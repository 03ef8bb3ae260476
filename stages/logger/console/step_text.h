/* A step's figures as one plain line, and the pieces of it that other records share. All of it is printable. */
#pragma once

#include "stages/logger/history/step_line.h"

enum { SHOWN_NAME_BYTES = 64 };

/* The whole line, without its end. `steps` is the run's length, or 0. */
void step_text_add(buffer *out, const step_line *line, int64_t steps, double seconds_a_step);

/* Each of these starts with two spaces, unless it has nothing to say. */
void step_text_add_scores(buffer *out, const step_line *line); /* accuracies, and the tasks' losses */
void step_text_add_throughput(buffer *out, const step_line *line);
void step_text_add_share(buffer *out, const char *label, double share);

/* A name, made printable. Of a long one it keeps the end, where names differ. */
void add_shortened(buffer *out, const char *name, size_t size, size_t most_bytes);
