#include "stdin_lines.h"

#include <errno.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/decoder.h"
#include "base/text.h"

enum { READ_BYTES = 1 << 16 };

static bool input_is_waiting(void) {
    return poll(&(struct pollfd){STDIN_FILENO, .events = POLLIN}, 1, 0) > 0;
}

static bool hand_over(line_answerer *answer, const char *text, const char *end, int64_t *count, error *err) {
    text += ++*count == 1 ? text_mark_bytes(text, (size_t)(end - text)) : 0;
    while (end > text && end[-1] == '\r')
        end--;
    return answer(text, (size_t)(end - text), err) || wrap(err, "line %" PRId64, *count);
}

bool stdin_each_line(line_answerer *answer, bool (*before_waiting)(error *err), int64_t *count, error *err) {
    buffer held = {0};
    char fresh[READ_BYTES];
    bool ok = true;
    *count = 0;
    for (ssize_t size = 1; ok && size > 0;) {
        if (before_waiting && !input_is_waiting() && !(ok = before_waiting(err)))
            break;
        size = TEMP_FAILURE_RETRY(read(STDIN_FILENO, fresh, sizeof fresh));
        ok = size >= 0 || fail_errno(err, ERR_INPUT, "reading standard input");
        size_t start = 0, searched = held.count;
        buffer_append(&held, fresh, (size_t)MAX(size, 0));
        for (const char *end; ok && (end = memchr(held.items + searched, '\n', held.count - searched));
             start = searched) {
            ok = hand_over(answer, held.items + start, end, count, err);
            searched = (size_t)(end + 1 - held.items);
        }
        if (start)
            buffer_drop_front(&held, start);
    }
    ok = ok && (!held.count || hand_over(answer, held.items, held.items + held.count, count, err));
    free(held.items);
    return ok;
}

bool stdin_refuse_file(const char *instead, error *err) {
    struct stat info;
    return fstat(STDIN_FILENO, &info) != 0 || !S_ISREG(info.st_mode) || info.st_size == 0 ||
           lseek(STDIN_FILENO, 0, SEEK_CUR) != 0 ||
           fail(err, ERR_INPUT, "the file on standard input would be ignored; leave out %s, or add </dev/null",
                instead);
}
