#include "nn/tracking.h"

parameter_group *tracking_group(parameter_store *store) {
    if (!store->tracked) {
        store->tracked = parameters_add_group(store);
        store->tracked->frozen = store->tracked->tracked = true;
    }
    return store->tracked;
}

static int64_t tracked_bytes(const parameter_store *store) {
    return store->tracked->banks[0].count * (int64_t)sizeof(float);
}

void tracking_begin(const parameter_store *store) {
    parameter_group *group = store->tracked;
    if (!group)
        return;
    if (!group->advanced)
        group->advanced = device_take(store->device, tracked_bytes(store));
    device_copy(store->device, STREAM_MAIN, group->advanced, group->banks[0].values, tracked_bytes(store));
}

static void sum_over_team(team *replicas, float *own, int64_t count) {
    const int size = team_size(replicas);
    float *all = NEW_ARRAY(float, size *count);
    team_gather_host(replicas, own, all, count * (int64_t)sizeof(float));
    for (int64_t i = 0; i < count; i++) {
        double sum = 0;
        for (int rank = 0; rank < size; rank++)
            sum += all[rank * count + i];
        own[i] = (float)sum;
    }
    free(all);
}

void tracking_pool(const parameter_store *store, int64_t rows, team *replicas, host_summer *sum_over_hosts,
                   void *context) {
    if (!store->tracked || !(replicas || sum_over_hosts))
        return;
    const int64_t count = store->tracked->banks[0].count;
    float *terms = NEW_ARRAY(float, count + 1); /* the last is the weight of the others */
    device_read(store->device, terms, store->tracked->advanced, tracked_bytes(store));
    terms[count] = 1;
    for (int64_t i = 0; i <= count; i++)
        terms[i] *= (float)rows;
    if (replicas)
        sum_over_team(replicas, terms, count + 1);
    if (sum_over_hosts)
        sum_over_hosts(context, terms, count + 1);
    for (int64_t i = 0; i < count; i++)
        terms[i] /= terms[count];
    if (terms[count] > 0)
        device_write(store->device, store->tracked->advanced, terms, tracked_bytes(store));
    free(terms);
}

void tracking_adopt(const parameter_store *store) {
    const parameter_group *group = store->tracked;
    if (group)
        device_copy(store->device, STREAM_MAIN, group->banks[0].values, group->advanced, tracked_bytes(store));
}
