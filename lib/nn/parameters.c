#include "nn/parameters.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/hash.h"

enum { ALIGNED_FLOATS = 64 };

parameter_group *parameters_add_group(parameter_store *store) {
    parameter_group *group = NEW(parameter_group);
    PUSH(&store->groups, group);
    return group;
}

parameter *parameters_add(parameter_group *group, int64_t columns) {
    parameter *added = NEW(parameter);
    *added = (parameter){group, .columns = columns};
    PUSH(&group->members, added);
    return added;
}

tensor_view *parameters_add_view(parameter_store *store, parameter *owner, int64_t rows, view_init init,
                                 const char *name_format, ...) {
    char name[256];
    va_list arguments;
    va_start(arguments, name_format);
    vsnprintf(name, sizeof name, name_format, arguments);
    va_end(arguments);
    PUSH(&store->views, (tensor_view){text_copy(name), owner, owner->rows, rows, init, .zeroed_row = -1});
    owner->rows += rows;
    return &store->views.items[store->views.count - 1];
}

static void lay_out(parameter_store *store) {
    store->flat_count = 0;
    EACH (each, &store->groups) {
        parameter_group *group = *each;
        group->count = 0;
        EACH (member, &group->members) {
            (*member)->offset = group->count;
            group->count += round_up(parameter_elements(*member), ALIGNED_FLOATS);
        }
        group->flat_offset = store->flat_count;
        store->flat_count += group->count;
    }
}

void parameters_allocate(parameter_store *store, plane which, float *flat) {
    lay_out(store);
    int64_t bytes = store->flat_count * (int64_t)sizeof(float);
    flat = flat ? device_adopt(store->device, flat, bytes) : device_take(store->device, bytes);
    EACH (group, &store->groups)
        (*group)->planes[which] = flat + (*group)->flat_offset;
    parameters_clear(store, which);
}

void parameters_clear(parameter_store *store, plane which) {
    EACH (group, &store->groups)
        device_zero(store->device, (*group)->planes[which], (*group)->count * (int64_t)sizeof(float));
}

void parameters_free(parameter_store *store) {
    EACH (group, &store->groups) {
        EACH (member, &(*group)->members)
            free(*member);
        free((*group)->members.items);
        free(*group);
    }
    EACH (view, &store->views)
        free(view->name);
    free(store->groups.items);
    free(store->views.items);
}

int64_t parameters_count(const parameter_store *store) {
    int64_t count = 0;
    EACH (view, &store->views)
        count += view_elements(view);
    return count;
}

static float *view_data(const tensor_view *view, plane which) {
    return parameter_data(view->owner, which) + view->first_row * MAX(view->owner->columns, 1);
}

uint64_t parameters_hash(const parameter_store *store) {
    uint64_t *sum = device_take(store->device, sizeof *sum), hash;
    device_zero(store->device, sum, sizeof *sum);
    EACH (view, &store->views)
        LAUNCH(store->device, hash_sum, .count = view_elements(view), .key = hash_text(0, view->name),
               .x = view_data(view, PLANE_WEIGHTS), .out = sum);
    device_read(store->device, &hash, sum, sizeof hash);
    device_release(store->device, sum, sizeof *sum);
    return hash;
}

int64_t view_elements(const tensor_view *view) {
    return view->rows * MAX(view->owner->columns, 1);
}

json_t *view_shape(const tensor_view *view) {
    return view->owner->columns ? json_build("[II]", view->rows, view->owner->columns) : json_build("[I]", view->rows);
}

void view_read(const parameter_store *store, const tensor_view *view, plane which, int64_t first, int64_t count,
               float *host) {
    device_read(store->device, host, view_data(view, which) + first, count * (int64_t)sizeof(float));
}

void view_write(parameter_store *store, const tensor_view *view, plane which, int64_t first, int64_t count,
                const float *host) {
    device_write(store->device, view_data(view, which) + first, host, count * (int64_t)sizeof(float));
}
