#include "wire/lifeline.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

void lifeline_send(lifeline *line, const json_t *message) {
    size_t start = line->unsent.count;
    uint32_t size = 0;
    buffer_append(&line->unsent, &size, sizeof size);
    message_encode(message, &line->unsent);
    size = (uint32_t)(line->unsent.count - start - sizeof size);
    memcpy(line->unsent.items + start, &size, sizeof size);
    lifeline_flush(line);
}

void lifeline_flush(lifeline *line) {
    while (line->unsent.count) {
        ssize_t sent = TEMP_FAILURE_RETRY(
            send(line->descriptor, line->unsent.items, line->unsent.count, MSG_DONTWAIT | MSG_NOSIGNAL));
        if (sent < 0 && errno == EAGAIN)
            return;
        /* If the other end is gone, reading will tell, after whatever it said last. */
        buffer_drop_front(&line->unsent, sent < 0 ? line->unsent.count : (size_t)sent);
    }
}

static bool read_more(lifeline *line) {
    char piece[1 << 16];
    ssize_t got = line->closed ? 0 : TEMP_FAILURE_RETRY(recv(line->descriptor, piece, sizeof piece, MSG_DONTWAIT));
    if (got > 0)
        buffer_append(&line->unread, piece, (size_t)got);
    else if (got == 0 || errno != EAGAIN)
        line->closed = true;
    return got > 0;
}

bool lifeline_receive(lifeline *line, json_t **message, error *err) {
    *message = NULL;
    do {
        uint32_t size;
        if (line->unread.count < sizeof size)
            continue;
        memcpy(&size, line->unread.items, sizeof size);
        if (size > MESSAGE_LIMIT_BYTES)
            return fail(err, ERR_INPUT, "a message claims %" PRIu32 " bytes, over the limit of %d", size,
                        MESSAGE_LIMIT_BYTES);
        if (line->unread.count < sizeof size + size)
            continue;
        bool ok = message_decode(line->unread.items + sizeof size, size, message, err);
        buffer_drop_front(&line->unread, sizeof size + size);
        return ok;
    } while (read_more(line));
    return true;
}

void lifeline_close(lifeline *line) {
    close(line->descriptor);
    free(line->unread.items);
    free(line->unsent.items);
    *line = (lifeline){.descriptor = -1, .closed = true};
}
