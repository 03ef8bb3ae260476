#include "base/system/output.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

static bool reader_has_left(void) {
    struct pollfd end = {.fd = STDOUT_FILENO};
    return poll(&end, 1, 0) == 1 && end.revents & (POLLERR | POLLHUP);
}

int output_exit_code(const char *program, int code) {
    const int cause = fflush(stdout) == 0 ? 0 : errno;
    if (code || !ferror(stdout) || reader_has_left())
        return code;
    error err;
    error_set(&err, ERR_SYSTEM, "writing standard output: %s", cause ? strerror(cause) : "some of it was lost");
    return error_print(program, &err);
}
