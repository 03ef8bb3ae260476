#include "input_file.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "base/system/subprocess.h"
#include "wire/prompts.h"

enum { READ_BYTES = 1 << 16 };

static bool add_whole_lines(completer *with, buffer *held, size_t searched, error *err) {
    size_t start = 0;
    bool ok = true;
    for (const char *end; ok && (end = memchr(held->items + searched, '\n', held->count - searched));
         start = searched) {
        searched = (size_t)(end + 1 - held->items);
        json_t *line = json_loadb(held->items + start, searched - start, JSON_ALLOW_NUL, NULL);
        ok = line ? completer_add_line(with, line, err)
                  : fail(err, ERR_SYSTEM, "the loader sent a line that is no JSON");
        json_decref(line);
    }
    if (start)
        buffer_drop_front(held, start);
    return ok;
}

/* While no prompt is there, those under way go on: their writer may be waiting for the answers. */
static bool complete_all(completer *with, int from, error *err) {
    buffer held = {0};
    char fresh[READ_BYTES];
    bool ok = true;
    for (ssize_t size = 1; ok && size > 0;) {
        if (completer_is_busy(with) && poll(&(struct pollfd){from, .events = POLLIN}, 1, 0) <= 0) {
            ok = completer_step(with, err);
            continue;
        }
        size = TEMP_FAILURE_RETRY(read(from, fresh, sizeof fresh));
        const size_t searched = held.count;
        ok = size >= 0 || fail_errno(err, ERR_SYSTEM, "reading from the loader");
        buffer_append(&held, fresh, (size_t)MAX(size, 0));
        ok = ok && add_whole_lines(with, &held, searched, err);
    }
    free(held.items);
    return ok && completer_finish(with, err);
}

bool input_file_complete(completer *with, const char *input, const json_t *options, int *exit_code, error *err) {
    subprocess loader;
    const file_path path = path_expand(input);
    char *spelled = json_dumps(options, JSON_COMPACT);
    const bool has_started = subprocess_start(
        &loader, SUBPROCESS_WRITES, (const char *[]){"gradpipe-loader", PROMPTS_TOOL, path.text, spelled, NULL}, err);
    free(spelled);
    if (!has_started)
        return false;
    const bool ok = complete_all(with, loader.channel, err);
    if (!ok)
        kill(loader.pid, SIGKILL);
    close(loader.channel);
    const int status = subprocess_wait(&loader);
    return ok && subprocess_check_reader(status, input, exit_code, err);
}
