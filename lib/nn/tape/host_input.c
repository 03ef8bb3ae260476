#include "nn/tape/host_input.h"

static const device_stream SIDE = STREAM_REDUCE;

static int64_t used_bytes(const device *on, const tensor *x) {
    return activation_bytes(on, x->rows * x->width);
}

void host_input_begin_store(host_input *self, device *on, const tensor *x) {
    if (!self->bytes && !on->counting)
        self->copy = device_host_take(on, x->bytes);
    self->bytes = x->bytes;
    device_order(on, STREAM_MAIN, SIDE);
    device_fetch(on, SIDE, self->copy, x->data, used_bytes(on, x));
}

void host_input_end_store(host_input *self, device *on, tensor *x, bool returns) {
    device_order(on, SIDE, STREAM_MAIN); /* or the buffer's next owner could overwrite what is being copied */
    device_release(on, x->data, x->bytes);
    x->data = NULL;
    self->away = returns ? x : NULL;
}

void host_input_prefetch(host_input *self, device *on) {
    tensor *x = self->away;
    if (!x)
        return;
    x->data = device_take(on, x->bytes);
    device_order(on, STREAM_MAIN, SIDE); /* kernels that are queued may still use the buffer */
    device_send(on, SIDE, x->data, self->copy, used_bytes(on, x));
    self->away = NULL;
    self->returning = true;
}

void host_input_await(host_input *self, device *on) {
    host_input_prefetch(self, on);
    if (self->returning)
        device_order(on, SIDE, STREAM_MAIN);
    self->returning = false;
}

void host_input_free(host_input *self, device *on) {
    if (self->copy)
        device_host_release(on, self->copy);
}
