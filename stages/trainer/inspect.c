#include "inspect.h"

typedef struct {
    double least, most, mean, deviation;
} statistics;

/* The deviation is the sample's, as PyTorch's is. */
static statistics measure(device *on, const void *array, dtype type, int64_t first, int64_t count) {
    const int64_t piece = MIN(count, 1 << 20);
    float *values = NEW_ARRAY(float, 2 * piece), *raw = values + piece;
    double least = INFINITY, most = -INFINITY, centre = 0, sum = 0, squares = 0;
    for (int64_t at = 0; at < count; at += piece) {
        const int64_t size = MIN(piece, count - at);
        device_read(on, raw, (const char *)array + (first + at) * dtype_bytes(type), size * dtype_bytes(type));
        dtype_widen(type, raw, values, size);
        centre = at ? centre : values[0]; /* so that a norm's weights, all near 1, keep their small spread */
        for (int64_t i = 0; i < size; i++) {
            least = MIN(least, values[i]);
            most = MAX(most, values[i]);
            sum += values[i] - centre;
            squares += (values[i] - centre) * (values[i] - centre);
        }
    }
    free(values);
    const double spread = squares - sum * sum / (double)count;
    return (statistics){least, most, centre + sum / (double)count,
                        sqrt((spread < 0 ? 0 : spread) / (double)MAX(count - 1, 1))};
}

static json_t *inspect_view(device *on, const tensor_view *view, const float *gradient, double targets) {
    const parameter *owner = view->owner;
    const int64_t first = view->first_row * MAX(owner->columns, 1), count = view_elements(view);
    const bool trains = view_trains(view);
    statistics of = measure(on, trains ? parameter_plane(owner, PLANE_WEIGHTS) : owner->copy,
                            trains ? DTYPE_F32 : owner->type, first, count);
    json_t *figures =
        json_build("{ss so so so so so}", "name", view->name, "shape", view_shape(view), "max", json_figure(of.most),
                   "min", json_figure(of.least), "std", json_figure(of.deviation), "mean", json_figure(of.mean));
    if (!trains) /* a null would say that its gradient is not finite */
        return figures;
    statistics grad = measure(on, gradient, DTYPE_F32, owner->group->flat_offset + owner->offset + first, count);
    json_object_set_new(figures, "grad_std", json_figure(grad.deviation / targets));
    json_object_set_new(figures, "grad_mean", json_figure(grad.mean / targets));
    return figures;
}

json_t *inspect_tensors(const parameter_store *store, const float *gradient, double targets, json_t **frozen) {
    json_t *all = json_array();
    if (!*frozen)
        *frozen = json_object();
    EACH (view, &store->views)
        if (view_trains(view))
            json_array_append_new(all, inspect_view(store->device, view, gradient, targets));
    EACH (view, &store->views) {
        if (!view_trains(view) && !json_object_get(*frozen, view->name))
            json_object_set_new(*frozen, view->name, inspect_view(store->device, view, NULL, 1));
        if (!view_trains(view))
            json_array_append(all, json_object_get(*frozen, view->name));
    }
    return all;
}
