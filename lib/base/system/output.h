/* Standard output that could not be written, as on a full disk. */
#pragma once

/* A command's exit code: `code`, unless that is 0 and some of its output was lost. A reader may leave early. */
int output_exit_code(const char *program, int code);
