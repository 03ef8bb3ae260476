/* Messages: msgpack maps with text keys on the wire, json_t in memory. docs/protocol.md lists them. */
#pragma once

#include "base/json.h"

enum { EXIT_PROTOCOL_BROKEN = 76, PROTOCOL_VERSION = 1, MESSAGE_LIMIT_BYTES = 64 << 20, MESSAGE_MOST_VALUES = 1 << 22 };

/* A message of `type` about `step`, with the fields of `fields` (taken over; may be NULL). */
json_t *message_new(const char *type, int64_t step, json_t *fields);

void message_encode(const json_t *message, buffer *out);
/* Checks the envelope too: the version, and that `type` and `step` are there. Non-finite floats become null. */
bool message_decode(const void *bytes, size_t size, json_t **out, error *err);

bool message_is(const json_t *message, const char *type);
int64_t message_step(const json_t *message);

/* For messages from a peer, which carry their sender in `from`: one that breaks the protocol ends this process, naming
 * the sender and the field. message_take is json_unpack. */
void message_take(const json_t *message, const char *format, ...);
_Noreturn void message_reject(const json_t *message, const char *format, ...) PRINTF_LIKE(2);
/* Ends the process with the code that tells the supervisor that a restart would not help. */
_Noreturn void protocol_broken(const char *format, ...) PRINTF_LIKE(1);
