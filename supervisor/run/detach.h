/* `gradpipe run --detach`. The command stays until training has begun, so that whatever is wrong with the manifest, the
 * data or the model is told at once, with its usual exit code. */
#pragma once

/* Returns in a new process, in a session of its own. The old one waits for detach_complete or for the end. */
void detach_begin(void);
/* Turns this process's output to a file in `log_folder`, and lets the old one go. Does nothing unless it is detached.
 */
void detach_complete(const char *run_folder, const char *log_folder);
/* For a stage that starts before that: where its standard output goes, or -1 for this process's own. */
int detach_output(const char *log_folder);
