/* A message from the wire. One that is accepted must survive being sent on. */
#include "wire/message.h"

#include "tests/fuzz/fuzz.h"

void fuzz_message(const char *data, size_t size) {
    json_t *message, *again;
    error err = {0};
    if (!fuzz_accepted(message_decode(data, size, &message, &err), &err))
        return;
    buffer bytes = {0};
    message_encode(message, &bytes);
    CHECK(message_decode(bytes.items, bytes.count, &again, &err) && json_equal(message, again));
    bytes.count = 0;
    json_append(&bytes, message, 0); /* as the logger does with an event */
    free(bytes.items);
    json_decref(again);
    json_decref(message);
}
