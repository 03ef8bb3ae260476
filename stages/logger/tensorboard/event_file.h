/* TensorBoard's event files: protocol buffers in frames with checksums. The functions append to a buffer. */
#pragma once

#include "base/memory.h"

/* A file's first frame, which is always EVENT_FILE_HEADER_BYTES long. */
enum { EVENT_FILE_HEADER_BYTES = 42 };
void event_file_add_header(buffer *file, double time);
/* Has a reader that knows earlier files forget all that they held. */
void event_file_add_restart(buffer *file, double time);
/* `summary` was filled by the functions below. */
void event_file_add_summary(buffer *file, double time, int64_t step, const buffer *summary);

/* Tags and texts are UTF-8. TensorBoard shows a text as Markdown. */
void summary_add_scalar(buffer *summary, const char *tag, double value);
/* A histogram in which each whole number i below `size` occurs counts[i] times. */
void summary_add_counts(buffer *summary, const char *tag, const double *counts, size_t size);
void summary_add_text(buffer *summary, const char *tag, const char *text);

/* A run's hyperparameters are gathered in a `session`, which the summary takes over. A text that spells a number,
 * `true` or `false` counts as that. */
void hparams_add(buffer *session, const char *name, const char *text);
void summary_add_hparams(buffer *summary, buffer session, double time);
