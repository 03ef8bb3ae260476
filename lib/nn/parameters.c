#include "nn/parameters.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/hash.h"

enum { ALIGNED_ELEMENTS = 128 };

parameter_group *parameters_add_group(parameter_store *store) {
    parameter_group *group = NEW(parameter_group);
    PUSH(&store->groups, group);
    return group;
}

parameter *parameters_add(parameter_group *group, int64_t columns) {
    parameter *added = NEW(parameter);
    *added = (parameter){group, .columns = columns, .whole_columns = columns};
    PUSH(&group->members, added);
    return added;
}

parameter *parameters_add_split(const parameter_store *store, parameter_group *group, int64_t columns,
                                parameter_split split) {
    parameter *added = parameters_add(group, columns);
    if (store->place.size > 1)
        added->split = (parameter_split){split.axis, MAX(split.sections, 1)};
    if (added->split.axis == SPLIT_COLUMNS)
        added->columns = added->split.sections * place_share(store->place, columns / added->split.sections);
    return added;
}

static rank_piece piece_of(tensor_place place, const parameter *owner, int64_t whole_rows) {
    if (owner->split.axis == SPLIT_NONE)
        return (rank_piece){0};
    const bool by_rows = owner->split.axis == SPLIT_ROWS;
    const int64_t section = (by_rows ? whole_rows : owner->whole_columns) / owner->split.sections;
    const int64_t unit = by_rows ? MAX(owner->columns, 1) : 1;
    CHECK(place_share(place, section) > 0);
    return (rank_piece){section * unit, place_first(place, section) * unit, place_share(place, section) * unit};
}

tensor_view *parameters_add_view(parameter_store *store, parameter *owner, int64_t rows, view_init init,
                                 const char *name_format, ...) {
    char name[256];
    va_list arguments;
    va_start(arguments, name_format);
    vsnprintf(name, sizeof name, name_format, arguments);
    va_end(arguments);
    const rank_piece piece = piece_of(store->place, owner, rows);
    const int64_t own_rows =
        owner->split.axis == SPLIT_ROWS ? owner->split.sections * piece.length / MAX(owner->columns, 1) : rows;
    PUSH(&store->views, (tensor_view){text_copy(name), text_copy(name), false, owner, owner->rows, own_rows,
                                      .init = init, .gain = 1, .zeroed_row = -1, .whole_rows = rows, .piece = piece});
    owner->rows += own_rows;
    owner->whole_rows += rows;
    return &store->views.items[store->views.count - 1];
}

static int64_t padded_elements(const parameter *self) {
    return round_up(self->columns ? parameter_padded_rows(self) * self->columns : self->rows, ALIGNED_ELEMENTS);
}

static void lay_out_planes(parameter_store *store) {
    EACH (each, &store->groups) {
        parameter_group *group = *each;
        EACH (member, &group->members) {
            (*member)->offset = group->count;
            group->count += group->frozen ? 0 : padded_elements(*member);
        }
        group->flat_offset = store->flat_count;
        store->flat_count += group->count;
    }
}

/* The bytes of the frozen groups' copies, or of the others'. With a `block`, it also places them there. */
static int64_t lay_out_copies(parameter_store *store, bool frozen, char *block) {
    const dtype precision = store->device->settings.precision;
    int64_t bytes = 0;
    EACH (group, &store->groups) {
        EACH (member, &(*group)->members) {
            parameter *p = *member;
            if ((*group)->frozen != frozen)
                continue;
            p->type = !p->columns ? DTYPE_F32 : frozen && precision == DTYPE_F32 ? store->frozen.type : precision;
            if (!frozen && p->type == DTYPE_F32)
                continue;
            p->copy = block ? block + bytes : NULL;
            bytes += padded_elements(p) * dtype_bytes(p->type);
        }
    }
    return bytes;
}

/* `shared` is zero already. */
static int64_t place_copies(parameter_store *store, bool frozen, void *shared) {
    int64_t bytes = lay_out_copies(store, frozen, NULL);
    if (bytes == 0)
        return 0;
    char *block = shared ? device_adopt(store->device, shared, bytes) : device_take(store->device, bytes);
    if (!shared)
        device_zero(store->device, block, bytes);
    return lay_out_copies(store, frozen, block);
}

void parameters_place(parameter_store *store, frozen_home frozen) {
    store->frozen = frozen;
    lay_out_planes(store);
    parameters_allocate(store, PLANE_WEIGHTS, NULL);
    place_copies(store, false, NULL);
    store->frozen_bytes = place_copies(store, true, frozen.shared);
}

float *parameters_allocate(parameter_store *store, plane which, float *flat) {
    int64_t bytes = store->flat_count * (int64_t)sizeof(float);
    flat = flat ? device_adopt(store->device, flat, bytes) : device_take(store->device, bytes);
    EACH (group, &store->groups)
        (*group)->planes[which] = flat + (*group)->flat_offset;
    parameters_clear(store, which);
    return flat;
}

void parameters_clear(parameter_store *store, plane which) {
    device_zero(store->device, store->groups.items[0]->planes[which], store->flat_count * (int64_t)sizeof(float));
}

void parameters_free(parameter_store *store) {
    EACH (group, &store->groups) {
        EACH (member, &(*group)->members)
            free(*member);
        free((*group)->members.items);
        free(*group);
    }
    EACH (view, &store->views) {
        free(view->name);
        free(view->base_name);
    }
    free(store->groups.items);
    free(store->views.items);
}

int64_t parameters_count(const parameter_store *store, bool with_frozen) {
    int64_t count = 0;
    EACH (view, &store->views)
        count += with_frozen || view_trains(view) ? view_whole_elements(view) : 0;
    return count;
}

static int64_t view_start(const tensor_view *view) {
    return view->first_row * MAX(view->owner->columns, 1);
}

uint64_t parameters_hash(const parameter_store *store) {
    uint64_t *sum = device_take(store->device, sizeof *sum), hash;
    device_zero(store->device, sum, sizeof *sum);
    EACH (view, &store->views)
        if (view_trains(view) && parameter_is_own(store, view->owner))
            LAUNCH(store->device, hash_sum, .count = view_elements(view), .key = hash_text(0, view->name),
                   .x = parameter_plane(view->owner, PLANE_WEIGHTS) + view_start(view), .out = sum,
                   .piece = view->piece);
    device_read(store->device, &hash, sum, sizeof hash);
    device_release(store->device, sum, sizeof *sum);
    return hash;
}

int64_t view_elements(const tensor_view *view) {
    return view->rows * MAX(view->owner->columns, 1);
}

int64_t view_whole_elements(const tensor_view *view) {
    return view->whole_rows * MAX(view->owner->whole_columns, 1);
}

json_t *view_shape(const tensor_view *view) {
    const int64_t rows = view->whole_rows, columns = view->owner->whole_columns;
    if (view->slabs)
        return json_build("[III]", view->slabs, rows / view->slabs, columns);
    return columns ? json_build("[II]", rows, columns) : json_build("[I]", rows);
}

bool view_needs_filling(const parameter_store *store, const tensor_view *view) {
    return !store->device->counting && (view_trains(view) || !store->frozen.read_only);
}

void view_fetch(const parameter_store *store, device_stream stream, const tensor_view *view, plane which, int64_t first,
                int64_t count, float *host) {
    CHECK(view_trains(view));
    device_fetch(store->device, stream, host, parameter_plane(view->owner, which) + view_start(view) + first,
                 count * (int64_t)sizeof(float));
}

void view_write(parameter_store *store, const tensor_view *view, plane which, int64_t first, int64_t count,
                float *host) {
    const parameter *owner = view->owner;
    first += view_start(view);
    if (view_trains(view))
        device_write(store->device, parameter_plane(owner, which) + first, host, count * (int64_t)sizeof(float));
    if (which != PLANE_WEIGHTS || !owner->copy)
        return;
    dtype_narrow(owner->type, host, host, count);
    device_write(store->device, (char *)owner->copy + first * dtype_bytes(owner->type), host,
                 count * dtype_bytes(owner->type));
}
