#include "nn/store/tracking.h"

parameter_group *tracking_group(parameter_store *store) {
    if (!store->tracked) {
        store->tracked = parameters_add_group(store);
        store->tracked->frozen = store->tracked->tracked = true;
    }
    return store->tracked;
}

static int64_t tracked_bytes(const parameter_store *store) {
    return store->tracked->flat_buffers[0].count * (int64_t)sizeof(float);
}

void tracking_begin(const parameter_store *store) {
    parameter_group *group = store->tracked;
    if (!group)
        return;
    if (!group->advanced)
        group->advanced = device_take(store->device, tracked_bytes(store));
    device_copy(store->device, STREAM_MAIN, group->advanced, group->flat_buffers[0].values, tracked_bytes(store));
}

void tracking_pool(const parameter_store *store, process_group *replicas, int64_t rows) {
    if (!store->tracked || !replicas)
        return;
    const int size = process_group_size(replicas);
    const int64_t count = store->tracked->flat_buffers[0].count;
    int64_t rows_of[size], all_rows = 0;
    float *all = NEW_ARRAY(float, (size + 1) * count), *own = all + size * count;
    device_read(store->device, own, store->tracked->advanced, tracked_bytes(store));
    all_gather_host(replicas, &rows, rows_of, sizeof rows);
    all_gather_host(replicas, own, all, tracked_bytes(store));
    for (int rank = 0; rank < size; rank++)
        all_rows += rows_of[rank];
    for (int64_t i = 0; i < count && all_rows > 0; i++) {
        double sum = 0;
        for (int rank = 0; rank < size; rank++)
            sum += (double)all[rank * count + i] * (double)rows_of[rank];
        own[i] = (float)(sum / (double)all_rows);
    }
    device_write(store->device, store->tracked->advanced, own, tracked_bytes(store));
    free(all);
}

void tracking_adopt(const parameter_store *store) {
    const parameter_group *group = store->tracked;
    if (group)
        device_copy(store->device, STREAM_MAIN, group->flat_buffers[0].values, group->advanced, tracked_bytes(store));
}
