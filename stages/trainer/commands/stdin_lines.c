#include "stdin_lines.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/decoder.h"

bool stdin_each_line(bool (*answer)(const char *text, size_t size, error *err), int64_t *count, error *err) {
    char *line = NULL;
    size_t room = 0;
    bool ok = true;
    *count = 0;
    for (ssize_t size; ok && (size = getline(&line, &room, stdin)) >= 0;) {
        const char *text = line + (++*count == 1 ? text_mark_bytes(line, (size_t)size) : 0), *end = line + size;
        while (end > text && (end[-1] == '\n' || end[-1] == '\r'))
            end--;
        ok = answer(text, (size_t)(end - text), err) || wrap(err, "line %" PRId64, *count);
    }
    free(line);
    return ok && (feof(stdin) || fail_errno(err, ERR_INPUT, "reading standard input"));
}

bool stdin_refuse_file(const char *instead, error *err) {
    struct stat info;
    return fstat(STDIN_FILENO, &info) != 0 || !S_ISREG(info.st_mode) || info.st_size == 0 ||
           lseek(STDIN_FILENO, 0, SEEK_CUR) != 0 ||
           fail(err, ERR_INPUT, "the file on standard input would be ignored; leave out %s, or add </dev/null",
                instead);
}
