#include "inspect.h"

/* Of some of a tensor's elements. */
typedef struct {
    double count, least, most, mean;
    double spread; /* the summed squares of the distances from the mean */
} statistics;

typedef struct {
    statistics weights, gradient;
} view_statistics;

static statistics measure(device *on, const void *array, dtype type, int64_t first, int64_t count) {
    const int64_t piece = MIN(count, 1 << 20);
    float *values = NEW_ARRAY(float, 2 * piece), *raw = values + piece;
    double least = INFINITY, most = -INFINITY, centre = 0, sum = 0, squares = 0;
    for (int64_t at = 0; at < count; at += piece) {
        const int64_t size = MIN(piece, count - at);
        device_read(on, raw, dtype_at(type, array, first + at), dtype_bytes(type, size));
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
    return (statistics){(double)count, least, most, centre + sum / (double)count, spread < 0 ? 0 : spread};
}

static statistics merge(statistics a, statistics b) {
    if (a.count == 0 || b.count == 0)
        return a.count == 0 ? b : a;
    const double count = a.count + b.count, distance = b.mean - a.mean;
    return (statistics){count, MIN(a.least, b.least), MAX(a.most, b.most), a.mean + distance * b.count / count,
                        a.spread + b.spread + distance * distance * a.count * b.count / count};
}

/* The sample's, as PyTorch's is. */
static double deviation(const statistics *of) {
    return sqrt(of->spread / MAX(of->count - 1, 1));
}

static view_statistics measure_own(const parameter_store *store, const tensor_view *view, const float *gradient) {
    const flat_buffer *in = view->owner->flat_buffer;
    device *owner_device = in->group->owner_device;
    const element_range own = view_own(store, view);
    const int64_t first = view_offset(view) + own.first - in->held.first;
    if (!own.count)
        return (view_statistics){0};
    if (!view_trains(view))
        return (view_statistics){.weights = measure(owner_device, in->rounded, in->type, first, own.count)};
    return (view_statistics){measure(owner_device, in->slots[SLOT_WEIGHTS], DTYPE_F32, first, own.count),
                             measure(owner_device, gradient ? gradient + in->flat_offset : in->slots[SLOT_GRADIENT],
                                     DTYPE_F32, first, own.count)};
}

static json_t *inspect_view(const parameter_store *store, process_group *everyone, const tensor_view *view,
                            const float *gradient, double targets) {
    const view_statistics own = measure_own(store, view, gradient);
    view_statistics parts[process_group_size(everyone)];
    all_gather_host(everyone, &own, parts, sizeof own);
    statistics of = {0}, grad = {0};
    for (int rank = 0; rank < process_group_size(everyone); rank++) {
        of = merge(of, parts[rank].weights);
        grad = merge(grad, parts[rank].gradient);
    }
    json_t *figures =
        json_build("{ss so so so so so}", "name", view->name, "shape", view_shape(view), "max", json_figure(of.most),
                   "min", json_figure(of.least), "std", json_figure(deviation(&of)), "mean", json_figure(of.mean));
    if (!view_trains(view)) /* a null would say that its gradient is not finite */
        return figures;
    json_object_set_new(figures, "grad_std", json_figure(deviation(&grad) / targets));
    json_object_set_new(figures, "grad_mean", json_figure(grad.mean / targets));
    return figures;
}

json_t *inspect_tensors(const parameter_store *store, process_group *everyone, const float *gradient, double targets,
                        json_t **frozen) {
    json_t *all = json_array();
    if (!*frozen)
        *frozen = json_object();
    EACH (view, &store->views)
        if (view_trains(view) && view->owner->role != ROLE_BUFFER)
            json_array_append_new(all, inspect_view(store, everyone, view, gradient, targets));
    EACH (view, &store->views) {
        if (view->owner->group->tracked || view->owner->role == ROLE_BUFFER || view->owner->group->absent)
            continue;
        if (!view_trains(view) && !json_object_get(*frozen, view->name))
            json_object_set_new(*frozen, view->name, inspect_view(store, everyone, view, NULL, 1));
        if (!view_trains(view))
            json_array_append(all, json_object_get(*frozen, view->name));
    }
    return all;
}
