/* A call to a server and its answer, as they travel. docs/protocol.md has the same for programs in other languages.
 *
 * Each is a message and then its *body*, in pieces, so that a server can turn a call away before it holds it, and so
 * that a slow line is told from a dead one. A call's body is its outline, the input, for backward the output's
 * gradient, and each layer's deep prompt. An answer's is the output; or for backward the gradients of the input and of
 * each deep prompt. */
#pragma once

#include "compute/device.h"
#include "remote/route.h"
#include "wire/link.h"

enum { CALL_PIECE_BYTES = 256 << 10 };

typedef struct {
    layer_range layers;
    bool backward;
    bool trains; /* dropout applies */
    dtype type;  /* of its tensors, and of its answer's */
    int64_t width, tokens, records;
    int64_t prompt_rows; /* of each deep prompt; 0 without them */
} call_shape;

/* The fields of the message `call`. Reading checks them against each other, and not against any server's limits. */
json_t *call_describe(const call_shape *shape);
bool call_read(const json_t *message, call_shape *out, error *err);

/* In tokens through one layer, forward. */
static inline double call_work(const call_shape *shape) {
    return (double)(shape->tokens * layer_count(shape->layers)) * (shape->backward ? 2 : 1);
}

/* The outline is the records' offsets and, if it trains, the tokens' keys. */
int64_t call_outline_bytes(const call_shape *shape);
bool call_check_outline(const call_shape *shape, const int32_t *offsets, error *err);
/* One packed tensor: a row for each token, or one layer's deep prompt. */
int64_t call_tensor_bytes(const call_shape *shape);
int64_t call_prompt_bytes(const call_shape *shape);
int64_t call_body_bytes(const call_shape *shape);
int64_t call_answer_bytes(const call_shape *shape);

/* For links that take no frame much larger than a piece. */
link_hub *call_hub_new(void);
/* Sends some of the body that belongs to the message numbered `number`. */
void call_send_pieces(host_link *on, const link_caller *to, int64_t number, const void *bytes, int64_t size);

/* A body on its way in. */
typedef struct {
    char *bytes;
    int64_t size, filled;
} call_body;

call_body call_body_new(int64_t size);
/* False if the piece does not fit. */
bool call_body_add(call_body *self, parcel *piece);

typedef enum { ANSWER_UNDER_WAY, ANSWER_WHOLE, ANSWER_MISSHAPEN } answer_progress;

/* For a caller: takes a parcel with the number of its `call`. The message `answer` allocates `body`, which starts
 * zeroed, and gives `flops`; the pieces fill it. Any other is ignored. */
answer_progress call_take_answer(const call_shape *call, parcel *got, call_body *body, double *flops);

/* Elements on a device. */
typedef struct {
    device *on;
    void *first;
    dtype type;
    int64_t count;
} device_array;

static inline device_array tensor_array(device *on, const tensor *like, activation *data) {
    return (device_array){on, data, on->activation_type, like->rows * like->width};
}

/* A packed tensor is a float, and then its elements in `type`, which are to be multiplied by it; padded to four bytes.
 * That factor is a power of two, and keeps fp16 within its range. Packing waits for the device. */
void call_pack(device_array from, dtype type, char *packed);
void call_unpack(const char *packed, dtype type, device_array to);
/* Adds its elements, times `factor`, to floats on the host. */
void call_accumulate(const char *packed, dtype type, int64_t count, float factor, float *sums);
