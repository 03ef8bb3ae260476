#include "wire/annotation.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

bool annotation_send(FILE *socket, json_t *message) {
    buffer line = {0};
    json_append(&line, message, 0);
    buffer_append(&line, "\n", 1);
    json_decref(message);
    ssize_t sent = 0;
    for (size_t at = 0; sent >= 0 && at < line.count; at += (size_t)sent)
        sent = TEMP_FAILURE_RETRY(send(fileno(socket), line.items + at, line.count - at, MSG_NOSIGNAL));
    free(line.items);
    return sent >= 0;
}

json_t *annotation_receive(FILE *socket) {
    char *line = NULL;
    const ssize_t size = getline(&line, &(size_t){0}, socket);
    json_t *message = size > 0 ? json_loadb(line, (size_t)size, JSON_ALLOW_NUL, NULL) : NULL;
    free(line);
    return message;
}
