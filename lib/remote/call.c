#include "remote/call.h"

#include <math.h>

enum { MOST_TOKENS = 1 << 24 };

json_t *call_describe(const call_shape *shape) {
    return json_build("{sI sI sb sb ss sI sI sI sI}", "first", shape->layers.first, "end", shape->layers.end,
                      "backward", shape->backward, "trains", shape->trains, "dtype", dtype_name(shape->type), "width",
                      shape->width, "tokens", shape->tokens, "records", shape->records, "prompt_rows",
                      shape->prompt_rows);
}

static bool check_count(const char *name, int64_t value, int64_t least, int64_t most, error *err) {
    return (value >= least && value <= most) ||
           fail(err, ERR_INPUT, "its `%s` is %" PRId64 ", and must be from %" PRId64 " to %" PRId64, name, value, least,
                most);
}

bool call_read(const json_t *message, call_shape *out, error *err) {
    int backward, trains;
    const char *type;
    if (!json_take(message, err, "its fields", "{sI sI sb sb ss sI sI sI sI}", "first", &out->layers.first, "end",
                   &out->layers.end, "backward", &backward, "trains", &trains, "dtype", &type, "width", &out->width,
                   "tokens", &out->tokens, "records", &out->records, "prompt_rows", &out->prompt_rows))
        return false;
    out->backward = backward;
    out->trains = trains;
    if (!dtype_from_name(type, &out->type) || !dtype_is_float(out->type))
        return fail(err, ERR_INPUT, "its `dtype` must be one of " DTYPE_CHOICES);
    return check_count("first", out->layers.first, 0, MOST_LAYERS - 1, err) &&
           check_count("end", out->layers.end, out->layers.first + 1, MOST_LAYERS, err) &&
           check_count("width", out->width, 1, MOST_WIDTH, err) &&
           check_count("tokens", out->tokens, 1, MOST_TOKENS, err) &&
           check_count("records", out->records, 1, out->tokens, err) &&
           check_count("prompt_rows", out->prompt_rows, 0, out->tokens / out->records, err) &&
           (trains || !backward || fail(err, ERR_INPUT, "it is `backward`, so it must say that it `trains`"));
}

int64_t call_outline_bytes(const call_shape *shape) {
    return (shape->records + 1 + (shape->trains ? shape->tokens : 0)) * (int64_t)sizeof(int32_t);
}

bool call_check_outline(const call_shape *shape, const int32_t *offsets, error *err) {
    bool rises = offsets[0] == 0 && offsets[shape->records] == shape->tokens;
    for (int64_t record = 0; record < shape->records; record++)
        rises &= (int64_t)offsets[record + 1] - offsets[record] >= MAX(shape->prompt_rows, 1);
    return rises ||
           fail(err, ERR_INPUT, "its offsets must rise from 0 to its %" PRId64 " tokens, by %" PRId64 " or more each",
                shape->tokens, MAX(shape->prompt_rows, 1));
}

static int64_t packed_bytes(dtype type, int64_t count) {
    return count ? (int64_t)sizeof(float) + round_up(dtype_bytes(type, count), sizeof(float)) : 0;
}

int64_t call_tensor_bytes(const call_shape *shape) {
    return packed_bytes(shape->type, shape->tokens * shape->width);
}

int64_t call_prompt_bytes(const call_shape *shape) {
    return packed_bytes(shape->type, shape->prompt_rows * shape->width);
}

int64_t call_body_bytes(const call_shape *shape) {
    return call_outline_bytes(shape) + (1 + shape->backward) * call_tensor_bytes(shape) +
           layer_count(shape->layers) * call_prompt_bytes(shape);
}

int64_t call_answer_bytes(const call_shape *shape) {
    return call_tensor_bytes(shape) + (shape->backward ? layer_count(shape->layers) * call_prompt_bytes(shape) : 0);
}

link_hub *call_hub_new(void) {
    link_hub *hub = link_hub_new(1);
    link_hub_limit_frames(hub, 2 * CALL_PIECE_BYTES);
    return hub;
}

void call_send_pieces(host_link *on, const link_caller *to, int64_t number, const void *bytes, int64_t size) {
    for (int64_t at = 0; at < size; at += CALL_PIECE_BYTES)
        link_send_copy(on, to, message_new("piece", number, NULL), (const char *)bytes + at,
                       (size_t)MIN(CALL_PIECE_BYTES, size - at));
}

call_body call_body_new(int64_t size) {
    return (call_body){allocate(1, (size_t)size), size, 0};
}

bool call_body_add(call_body *self, parcel *piece) {
    const int64_t size = (int64_t)zmq_msg_size(&piece->payload);
    if (size == 0 || size > self->size - self->filled)
        return false;
    memcpy(self->bytes + self->filled, zmq_msg_data(&piece->payload), (size_t)size);
    self->filled += size;
    return true;
}

answer_progress call_take_answer(const call_shape *call, parcel *got, call_body *body, double *flops) {
    if (message_is(got->message, "answer") && !body->bytes) {
        *body = call_body_new(call_answer_bytes(call));
        *flops = fmin(fmax(json_get_figure(got->message, "flops"), 0), 1e30);
    }
    if (!message_is(got->message, "piece"))
        return ANSWER_UNDER_WAY;
    if (!call_body_add(body, got))
        return ANSWER_MISSHAPEN;
    return body->filled == body->size ? ANSWER_WHOLE : ANSWER_UNDER_WAY;
}

/* Leaves the greatest element just below 2^15, and returns the factor that undoes that. */
static float fit_half(float *values, int64_t count) {
    float greatest = 0;
    for (int64_t i = 0; i < count; i++)
        greatest = MAX(greatest, fabsf(values[i]));
    if (!isnormal(greatest))
        return 1;
    const int exponent = MAX(ilogbf(greatest) - 14, -100);
    const float scale = ldexpf(1, -exponent);
    for (int64_t i = 0; i < count; i++)
        values[i] *= scale;
    return ldexpf(1, exponent);
}

void call_pack(device_array from, dtype type, char *packed) {
    const int64_t bytes = dtype_bytes(from.type, from.count);
    float factor = 1;
    if (from.type == type) {
        device_read(from.on, packed + sizeof factor, from.first, bytes);
    } else {
        float *wide = NEW_ARRAY(float, from.count);
        void *raw = from.type == DTYPE_F32 ? wide : allocate(1, (size_t)bytes);
        device_read(from.on, raw, from.first, bytes);
        if (raw != wide) {
            dtype_widen(from.type, raw, wide, from.count);
            free(raw);
        }
        factor = type == DTYPE_F16 ? fit_half(wide, from.count) : 1;
        dtype_narrow(type, wide, packed + sizeof factor, from.count);
        free(wide);
    }
    memcpy(packed, &factor, sizeof factor);
}

static float factor_of(const char *packed) {
    float factor;
    memcpy(&factor, packed, sizeof factor);
    return factor;
}

static float *widened(const char *packed, dtype type, int64_t count, float factor) {
    float *wide = NEW_ARRAY(float, count);
    dtype_widen(type, packed + sizeof(float), wide, count);
    factor *= factor_of(packed);
    for (int64_t i = 0; factor != 1 && i < count; i++)
        wide[i] *= factor;
    return wide;
}

void call_unpack(const char *packed, dtype type, device_array to) {
    float *wide = to.type == type && factor_of(packed) == 1 ? NULL : widened(packed, type, to.count, 1);
    if (wide)
        dtype_narrow(to.type, wide, wide, to.count);
    device_write(to.on, to.first, wide ? (const char *)wide : packed + sizeof(float), dtype_bytes(to.type, to.count));
    free(wide);
}

void call_accumulate(const char *packed, dtype type, int64_t count, float factor, float *sums) {
    float *wide = widened(packed, type, count, factor);
    for (int64_t i = 0; i < count; i++)
        sums[i] += wide[i];
    free(wide);
}
