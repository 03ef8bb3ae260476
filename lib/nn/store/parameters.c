#include "nn/store/parameters.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/hash.h"
#include "nn/store/host_table.h"
#include "nn/store/quantized_state.h"

parameter_group *parameters_add_group(parameter_store *store) {
    parameter_group *group = NEW(parameter_group);
    PUSH(&store->groups, group);
    return group;
}

parameter *parameters_add(parameter_group *group, int64_t columns) {
    parameter *added = NEW(parameter);
    *added =
        (parameter){group, .columns = columns, .whole_columns = columns, .role = columns ? ROLE_MATRIX : ROLE_VECTOR};
    PUSH(&group->members, added);
    return added;
}

parameter *parameters_add_split(const parameter_store *store, parameter_group *group, int64_t columns,
                                parameter_split split) {
    parameter *added = parameters_add(group, columns);
    added->is_splittable = split.axis != SPLIT_NONE;
    if (store->place.size > 1)
        added->split = (parameter_split){split.axis, MAX(split.sections, 1)};
    if (added->split.axis == SPLIT_COLUMNS)
        added->columns = added->split.sections * rank_share(store->place, columns / added->split.sections);
    return added;
}

static rank_piece piece_of(parallel_rank place, const parameter *owner, int64_t whole_rows) {
    if (owner->split.axis == SPLIT_NONE)
        return (rank_piece){0};
    const bool by_rows = owner->split.axis == SPLIT_ROWS;
    const int64_t section = (by_rows ? whole_rows : owner->whole_columns) / owner->split.sections;
    const int64_t unit = by_rows ? MAX(owner->columns, 1) : 1;
    CHECK(rank_share(place, section) > 0);
    return (rank_piece){section * unit, rank_first(place, section) * unit, .length = rank_share(place, section) * unit};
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
    PUSH(&store->views,
         (tensor_view){text_copy(name), text_copy(name), .owner = owner, .first_row = owner->rows, .rows = own_rows,
                       .init = init, .gain = 1, .zeroed_row = -1, .whole_rows = rows, .piece = piece});
    owner->rows += own_rows;
    owner->whole_rows += rows;
    return &store->views.items[store->views.count - 1];
}

void parameters_cut_view(const parameter_store *store, tensor_view *view, row_sections sections) {
    if (!sections.rows[0] || view->owner->split.axis == SPLIT_NONE)
        return;
    CHECK(view->owner->split.axis == SPLIT_ROWS && view->owner->split.sections == 1);
    piece_span runs[UNEQUAL_SECTIONS];
    int64_t end = 0;
    for (int i = 0; i < UNEQUAL_SECTIONS; i++) {
        CHECK(sections.rows[i] > 0 && sections.rows[i] % store->place.size == 0);
        const int64_t length = sections.rows[i] / store->place.size * MAX(view->owner->columns, 1);
        runs[i] = (piece_span){end + store->place.rank * length, length};
        end += store->place.size * length;
    }
    CHECK(end == view_whole_elements(view));
    view->piece = (rank_piece){end, runs[0].start, runs[0].length, {runs[1], runs[2]}};
}

void parameters_turn(const parameter_store *store, tensor_view *view) {
    parameter *p = view->owner;
    const int64_t slabs = MAX(view->slabs, 1), rows = p->rows, whole_rows = p->whole_rows;
    CHECK(p->group->frozen && view->rows == rows && !piece_has_sections(&view->piece));
    view->rows = p->rows = slabs * p->columns;
    view->whole_rows = p->whole_rows = slabs * p->whole_columns;
    p->columns = rows / slabs;
    p->whole_columns = whole_rows / slabs;
    if (p->split.axis == SPLIT_ROWS)
        p->split = (parameter_split){SPLIT_COLUMNS, p->split.sections / slabs};
    else if (p->split.axis == SPLIT_COLUMNS)
        p->split = (parameter_split){SPLIT_ROWS, p->split.sections * slabs};
    view->piece = piece_of(store->place, p, view->whole_rows);
    view->turned = true;
}

void parameters_free(parameter_store *store) {
    EACH (group, &store->groups) {
        EACH (member, &(*group)->members)
            free(*member);
        host_table_free(*group);
        free((*group)->members.items);
        free(*group);
    }
    EACH (view, &store->views) {
        free(view->name);
        free(view->base_name);
        free(view->memory_name);
    }
    EACH (start, &store->pinned)
        device_host_release(store->device, *start);
    device_free(store->host);
    free(store->pinned.items);
    free(store->groups.items);
    free(store->views.items);
}

int64_t parameters_count(const parameter_store *store, bool with_frozen) {
    int64_t count = 0;
    EACH (view, &store->views)
        if (view->owner->role != ROLE_BUFFER && !view->is_alias)
            count += (with_frozen && !view->owner->group->tracked) || view_trains(view) ? view_whole_elements(view) : 0;
    return count;
}

int64_t parameters_state_bytes(const parameter_store *store) {
    int64_t bytes = 0;
    EACH (view, &store->views)
        for (state_slot which = 0; view_trains(view) && which < SLOT_COUNT; which++)
            if (which == SLOT_WEIGHTS || view_format(view, which).name)
                bytes += dtype_bytes(view_saved_type(view, which), view_whole_elements(view));
    return bytes;
}

int64_t view_offset(const tensor_view *view) {
    return view->owner->offset + view->first_row * MAX(view->owner->columns, 1);
}

/* Where an element of the view lies in the range of its flat buffer that this rank holds. */
static int64_t held_index(const tensor_view *view, int64_t first, int64_t count) {
    const element_range held = view->owner->flat_buffer->held;
    const int64_t index = view_offset(view) + first - held.first;
    CHECK(index >= 0 && index + count <= held.count);
    return index;
}

void *view_slot(const tensor_view *view, state_slot which, int64_t first, int64_t count) {
    return flat_buffer_slot_at(view->owner->flat_buffer, which, held_index(view, first, count));
}

/* Eight zeroed bytes for kernels to add to. */
static void *total_new(device *on) {
    void *total = device_take(on, sizeof(uint64_t));
    device_zero(on, total, sizeof(uint64_t));
    return total;
}

static void total_take(device *on, void *total, void *out) {
    device_read(on, out, total, sizeof(uint64_t));
    device_release(on, total, sizeof(uint64_t));
}

static uint64_t hash_on(const parameter_store *store, device *on) {
    uint64_t *total = total_new(on), hash;
    EACH (view, &store->views) {
        const element_range own = view_own(store, view);
        if (view_is_state(view) && own.count && view->owner->group->owner_device == on)
            LAUNCH(on, hash_sum, .first = own.first, .count = own.count, .key = hash_text(0, view->name),
                   .x = view_slot(view, SLOT_WEIGHTS, own.first, own.count), .out = total, .piece = view->piece);
    }
    total_take(on, total, &hash);
    return hash;
}

uint64_t parameters_hash(const parameter_store *store) {
    return hash_on(store, store->device) + (store->host ? hash_on(store, store->host) : 0);
}

static double square_sum_on(const parameter_store *store, device *on) {
    double *total = total_new(on), sum;
    EACH (group, &store->groups)
        EACH_FLAT_BUFFER (each, *group)
            if (!(*group)->frozen && (*group)->owner_device == on && flat_buffer_is_own(store, each))
                LAUNCH(on, square_sum, .count = each->held.count, .x = each->slots[SLOT_GRADIENT], .out = total);
    total_take(on, total, &sum);
    return sum;
}

double parameters_square_sum(const parameter_store *store) {
    const double on_device = square_sum_on(store, store->device); /* first, since it waits for the host's gradients */
    return on_device + (store->host ? square_sum_on(store, store->host) : 0);
}

int64_t view_elements(const tensor_view *view) {
    return view->rows * MAX(view->owner->columns, 1);
}

int64_t view_whole_elements(const tensor_view *view) {
    return view->whole_rows * MAX(view->owner->whole_columns, 1);
}

json_t *view_shape(const tensor_view *view) {
    const int64_t slabs = MAX(view->slabs, 1);
    const int64_t rows = view->turned ? slabs * view->owner->whole_columns : view->whole_rows,
                  columns = view->turned ? view->whole_rows / slabs : view->owner->whole_columns;
    if (view->is_counter)
        return json_array();
    if (view->kernel)
        return json_build("[IIII]", rows, columns / (view->kernel * view->kernel), view->kernel, view->kernel);
    if (view->slabs && !columns)
        return json_build("[II]", view->slabs, rows / view->slabs);
    if (view->slabs)
        return json_build("[III]", view->slabs, rows / view->slabs, columns);
    return columns ? json_build("[II]", rows, columns) : json_build("[I]", rows);
}

static element_range view_held(const tensor_view *view) {
    const element_range held = view->owner->flat_buffer->held;
    const int64_t start = held.first - view_offset(view);
    const int64_t first = MAX(start, 0), end = MIN(start + held.count, view_elements(view));
    return end > first ? (element_range){first, end - first} : (element_range){0};
}

element_range view_to_fill(const parameter_store *store, const tensor_view *view) {
    const bool is_own_copy = view_is_state(view) || view->owner->group->offload || !store->frozen.read_only;
    const bool fills = !store->device->counting && is_own_copy;
    return fills ? view_held(view) : (element_range){0};
}

element_range view_own(const parameter_store *store, const tensor_view *view) {
    return flat_buffer_is_own(store, view->owner->flat_buffer) ? view_held(view) : (element_range){0};
}

void view_fetch(const parameter_store *store, device_stream stream, const tensor_view *view, state_slot which,
                int64_t first, int64_t count, void *host) {
    CHECK(view_is_state(view));
    if (quantized_state_is_widened(view->owner->flat_buffer, which)) {
        quantized_state_fetch(view, stream, which, first, count, host);
        return;
    }
    device_fetch(view->owner->group->offload ? store->host : store->device, stream, host,
                 view_slot(view, which, first, count), dtype_bytes(view_format(view, which).type, count));
}

void view_write_stored(const tensor_view *view, state_slot which, int64_t first, int64_t count, const void *host) {
    device_write(view->owner->group->owner_device, view_slot(view, which, first, count), host,
                 dtype_bytes(view_format(view, which).type, count));
}

void view_write_values(parameter_store *store, const tensor_view *view, int64_t first, int64_t count,
                       const void *host) {
    const flat_buffer *flat = view->owner->flat_buffer;
    device_write(flat->group->offload ? store->host : store->device,
                 dtype_at(flat->type, flat->rounded, held_index(view, first, count)), host,
                 dtype_bytes(flat->type, count));
}

void view_write(parameter_store *store, const tensor_view *view, state_slot which, int64_t first, int64_t count,
                float *host) {
    const flat_buffer *flat = view->owner->flat_buffer;
    if (view_trains(view)) {
        if (flat->formats[which].type != DTYPE_F32)
            dtype_narrow(flat->formats[which].type, host, host, count);
        view_write_stored(view, which, first, count, host);
    }
    if (which != SLOT_WEIGHTS || !flat->rounded)
        return;
    dtype_narrow(flat->type, host, host, count);
    view_write_values(store, view, first, count, host);
}
