/* A model's parameters.
 *
 * A *group* is one flat, padded array: the unit of storage and of reduction. A *parameter* is a matrix or a vector in
 * a group, as the ops see it; Q, K and V are one. A *view* is a tensor as the model's files name it: some rows of a
 * parameter. Loading, saving, initialising and hashing all go by the views.
 *
 * A group that trains has float *planes*; in a 16-bit precision, the ops read its matrices from a rounded *copy*.
 * A frozen group has only the copy, in which vectors are floats.
 *
 * Under tensor parallelism a parameter is either *split*, and each rank of the tensor team holds a piece of each of its
 * views, or *replicated*. Sizes and offsets are those of this rank's piece unless they are called whole, so they differ
 * between ranks. No gradient is left partial: where a replicated parameter serves split activations, the op itself sums
 * its gradient over the team. So a replicated gradient is equal on all ranks, and counts once in the norm. */
#pragma once

#include "base/json.h"
#include "compute/device.h"

typedef struct parameter_group parameter_group;

/* The arrays that share a group's layout. */
typedef enum { PLANE_WEIGHTS, PLANE_GRADIENT, PLANE_FIRST_MOMENT, PLANE_SECOND_MOMENT, PLANE_COUNT } plane;

/* A process's place in its tensor team. Zeroed, it is alone. */
typedef struct {
    int rank, size;
} tensor_place;

/* The axis is cut into equal `sections` (0 is 1), and each rank takes its share of each. A vector has only rows. */
typedef struct {
    enum { SPLIT_NONE, SPLIT_ROWS, SPLIT_COLUMNS } axis;
    int64_t sections;
} parameter_split;

typedef struct {
    parameter_group *group;
    int64_t offset, rows;
    int64_t columns;       /* 0 for a vector */
    void *copy;            /* or NULL */
    dtype type;            /* of what the ops read */
    parameter_split split; /* SPLIT_NONE in a process that is alone */
    int64_t whole_rows, whole_columns;
} parameter;

struct parameter_group {
    bool frozen;
    int64_t count;       /* of a plane; 0 if frozen */
    int64_t flat_offset; /* its place when all groups lie end to end */
    float *planes[PLANE_COUNT];
    VECTOR(parameter *) members;
};

typedef enum {
    INIT_NORMAL, /* with the model's deviation, times `gain` */
    INIT_ZEROS,
    INIT_ONES,
    INIT_STANDARD_NORMAL,
    INIT_UNIFORM, /* within 1 / sqrt(columns) */
} view_init;

typedef struct {
    char *name;      /* under which it is saved */
    char *base_name; /* in the files of the model that training starts from; NULL for an adapter's tensor */
    bool optional;   /* those files may lack it */
    parameter *owner;
    int64_t first_row, rows;
    int64_t slabs; /* if not 0, the shape is [slabs, rows / slabs, columns] */
    view_init init;
    float gain;
    int64_t zeroed_row; /* of a padding token in the whole tensor, or -1 */
    int64_t whole_rows;
    rank_piece piece;
} tensor_view;

/* Where the frozen weights lie. */
typedef struct {
    dtype type;     /* of the matrices, under fp32; a 16-bit precision stores them in its own */
    void *shared;   /* host memory of `frozen_bytes`, or NULL for the device's own */
    bool read_only; /* another process fills it */
} frozen_home;

typedef struct {
    device *device;
    tensor_place place;
    VECTOR(parameter_group *) groups;
    VECTOR(tensor_view) views;
    /* From parameters_place on. */
    frozen_home frozen;
    int64_t flat_count; /* of a plane, with padding */
    int64_t frozen_bytes;
} parameter_store;

/* Declaring. Everything belongs to the store. */
parameter_group *parameters_add_group(parameter_store *store);
/* A new parameter has no rows yet: each view adds its own. */
parameter *parameters_add(parameter_group *group, int64_t columns);
/* The same, split over the tensor team. `columns`, and the `rows` of its views, are the whole tensors'. */
parameter *parameters_add_split(const parameter_store *store, parameter_group *group, int64_t columns,
                                parameter_split split);
tensor_view *parameters_add_view(parameter_store *store, parameter *owner, int64_t rows, view_init init,
                                 const char *name_format, ...) PRINTF_LIKE(5);

/* Ends the declaring, and allocates the weights as zeros. */
void parameters_place(parameter_store *store, frozen_home frozen);
/* Gives every group that trains another zeroed plane: in `flat`, which holds flat_count floats, or else in new device
 * memory. Returns where it starts. */
float *parameters_allocate(parameter_store *store, plane which, float *flat);
void parameters_clear(parameter_store *store, plane which);
void parameters_free(parameter_store *store);

int64_t parameters_count(const parameter_store *store, bool with_frozen); /* of the whole model, without padding */
/* This rank's term of an opaque figure over the weights that train. The sum over the tensor team, modulo 2^64, is equal
 * under any layout. */
uint64_t parameters_hash(const parameter_store *store);

/* Where this rank's share of `whole` things starts, and its size. Shares differ by at most one. */
static inline int64_t place_first(tensor_place place, int64_t whole) {
    return whole * place.rank / MAX(place.size, 1);
}

static inline int64_t place_share(tensor_place place, int64_t whole) {
    return whole * (place.rank + 1) / MAX(place.size, 1) - place_first(place, whole);
}

/* Whether this rank answers for the parameter in a norm, a hash or a snapshot: rank 0 does for a replicated one. */
static inline bool parameter_is_own(const parameter_store *store, const parameter *self) {
    return self->split.axis != SPLIT_NONE || store->place.rank == 0;
}

static inline bool parameter_trains(const parameter *self) {
    return self && !self->group->frozen;
}

static inline int64_t parameter_elements(const parameter *self) {
    return self->rows * MAX(self->columns, 1);
}

/* A matrix is followed by rows of zeros up to this many, so that logits of any vocabulary have aligned rows. */
static inline int64_t parameter_padded_rows(const parameter *self) {
    return round_up(self->rows, self->rows < 1024 ? 8 : 64);
}

/* These two are looked up at each use, never kept: a group's storage may move. NULL where there is none. */
static inline float *parameter_plane(const parameter *self, plane which) {
    return parameter_trains(self) && self->group->planes[which] ? self->group->planes[which] + self->offset : NULL;
}

/* What the ops read, in `type`. */
static inline const void *parameter_values(const parameter *self) {
    return self && self->copy ? self->copy : parameter_plane(self, PLANE_WEIGHTS);
}

static inline bool view_trains(const tensor_view *view) {
    return parameter_trains(view->owner);
}

int64_t view_elements(const tensor_view *view);
int64_t view_whole_elements(const tensor_view *view);
json_t *view_shape(const tensor_view *view); /* of the whole tensor */
/* Whether this process has to give the view its values. */
bool view_needs_filling(const parameter_store *store, const tensor_view *view);

/* Between the host and elements [first, first + count) of this rank's piece. Only what trains is fetched,
 * as by device_fetch. Writing spoils `host`. */
void view_fetch(const parameter_store *store, device_stream stream, const tensor_view *view, plane which, int64_t first,
                int64_t count, float *host);
void view_write(parameter_store *store, const tensor_view *view, plane which, int64_t first, int64_t count,
                float *host);
