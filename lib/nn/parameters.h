/* A model's parameters.
 *
 * A *group* is one flat, padded array: the unit of storage and of reduction. A *parameter* is a matrix or a vector in
 * a group, as the ops see it; Q, K and V are one. A *view* is a tensor as the model's files name it: some rows of a
 * parameter. Loading, saving, initialising and hashing all go by the views. */
#pragma once

#include "base/json.h"
#include "compute/device.h"

typedef struct parameter_group parameter_group;

/* The arrays that share a group's layout. */
typedef enum { PLANE_WEIGHTS, PLANE_GRADIENT, PLANE_FIRST_MOMENT, PLANE_SECOND_MOMENT, PLANE_COUNT } plane;

typedef struct {
    parameter_group *group;
    int64_t offset, rows;
    int64_t columns; /* 0 for a vector */
} parameter;

struct parameter_group {
    int64_t count;
    int64_t flat_offset; /* its place when all groups lie end to end */
    float *planes[PLANE_COUNT];
    VECTOR(parameter *) members;
};

typedef enum { INIT_NORMAL, INIT_ZEROS, INIT_ONES } view_init;

typedef struct {
    char *name;
    const parameter *owner;
    int64_t first_row, rows;
    view_init init;
    int64_t zeroed_row; /* of a padding token, or -1 */
} tensor_view;

typedef struct {
    device *device;
    VECTOR(parameter_group *) groups;
    VECTOR(tensor_view) views;
    int64_t flat_count; /* with padding; valid once a plane is allocated */
} parameter_store;

/* Declaring. Everything belongs to the store. */
parameter_group *parameters_add_group(parameter_store *store);
/* A new parameter has no rows yet: each view adds its own. */
parameter *parameters_add(parameter_group *group, int64_t columns);
tensor_view *parameters_add_view(parameter_store *store, parameter *owner, int64_t rows, view_init init,
                                 const char *name_format, ...) PRINTF_LIKE(5);

/* Gives every group a zeroed plane: in `flat`, which holds flat_count floats, or else in new device memory. */
void parameters_allocate(parameter_store *store, plane which, float *flat);
void parameters_clear(parameter_store *store, plane which);
void parameters_free(parameter_store *store);

int64_t parameters_count(const parameter_store *store); /* without padding */
/* An opaque figure over the weights, equal under any layout. */
uint64_t parameters_hash(const parameter_store *store);

static inline int64_t parameter_elements(const parameter *self) {
    return self->rows * MAX(self->columns, 1);
}

/* Looked up at each use, never kept: a group's storage may move. NULL for no parameter. */
static inline float *parameter_data(const parameter *self, plane which) {
    return self ? self->group->planes[which] + self->offset : NULL;
}

int64_t view_elements(const tensor_view *view);
json_t *view_shape(const tensor_view *view);
/* Between the host and elements [first, first + count) of the tensor, in its file's order. */
void view_read(const parameter_store *store, const tensor_view *view, plane which, int64_t first, int64_t count,
               float *host);
void view_write(parameter_store *store, const tensor_view *view, plane which, int64_t first, int64_t count,
                const float *host);
