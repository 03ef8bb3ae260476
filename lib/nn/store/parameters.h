/* A model's parameters.
 *
 * A *group* holds what one block uses, and is the unit of offload and of reduction. A *parameter* is a matrix or a
 * vector in a group, as the ops see it; Q, K and V are one. A *view* is a tensor as the model's files name it: some
 * rows of a parameter. Loading, saving, initialising and hashing all go by the views.
 *
 * A group's parameters of one role and type lie end to end in a *flat buffer*, with padding between them. The ops read
 * its *values*, and add to its float gradient. The values of vectors are floats; those of matrices have the precision's
 * type, or the type that frozen weights are stored in.
 *
 * A flat buffer that trains also has *state slots*: the master weights, the summed gradient and the optimizer's state.
 * Its *owner device* holds and updates them. That is the store's device, or the host if the group is offloaded. Under
 * ZeRO each replica *holds* an equal range of the slots. nn/store/shard_prefetch.h moves whatever is not where the ops
 * need it.
 *
 * Under tensor parallelism a parameter is either *split*, and each rank of the tensor-parallel group holds a piece of
 * each of its views, or *replicated*. Sizes and offsets are those of this rank's piece unless they are called whole, so
 * they differ between ranks. No gradient is left partial: where a replicated parameter serves split activations, the op
 * itself sums its gradient over the process group. So a replicated gradient is equal on all ranks, and counts once in
 * the norm. */
#pragma once

#include "base/json.h"
#include "compute/device.h"

typedef struct parameter_group parameter_group;

enum { RULE_SLOTS = 2 };

typedef enum {
    SLOT_WEIGHTS,                                 /* the master weights, as floats */
    SLOT_GRADIENT,                                /* summed over the replicas, as floats */
    SLOT_RULE,                                    /* the first of the update rule's RULE_SLOTS */
    SLOT_OUTER_MOMENTUM = SLOT_RULE + RULE_SLOTS, /* of DiLoCo's outer step */
    SLOT_COUNT
} state_slot;

/* What an optimizer keeps in a state slot. */
typedef struct {
    const char *name; /* follows a view's name in checkpoints; NULL if the slot is not kept */
    dtype type;
} slot_format;

/* What a parameter, and so each of its views, is to the model. Weight decay and update rules go by it. */
typedef enum {
    ROLE_VECTOR,    /* a norm's weight, or a bias */
    ROLE_MATRIX,    /* a layer's linear map or filters, or a factor of LoRA */
    ROLE_EMBEDDING, /* rows that stand for tokens, positions or a prompt; also where the head is tied to them */
    ROLE_HEAD,      /* the last linear map, which gives the logits */
    ROLE_BUFFER,    /* floats that are loaded and saved with their group, but that no update changes */
} parameter_role;

/* A process's place in its tensor-parallel group, or among the replicas. Zeroed, it is alone. */
typedef struct {
    int rank, size;
} parallel_rank;

/* The axis is cut into equal `sections` (0 is 1), and each rank takes its share of each. A vector has only rows. */
typedef struct {
    enum { SPLIT_NONE, SPLIT_ROWS, SPLIT_COLUMNS } axis;
    int64_t sections;
} parameter_split;

/* The unequal sections of a tensor, such as its queries, keys and values. Zeroed, it has none. */
typedef struct {
    int64_t rows[UNEQUAL_SECTIONS];
} row_sections;

typedef enum { OFFLOAD_NONE, OFFLOAD_OPTIMIZER, OFFLOAD_ALL } offload_level;

/* Where a frozen table lies whose rows are only looked up: see nn/store/host_table.h. */
typedef enum { TABLE_ON_DEVICE, TABLE_ON_HOST, TABLE_IN_FILES } table_home;
typedef struct table_source table_source;

/* How the replicas and the host share a model's state. Zeroed, the device has all of it. */
typedef struct {
    parallel_rank replica;
    int zero;
    offload_level offload;
    int64_t offload_blocks; /* if above 0, the blocks after this many take the next lower level */
} sharding;

typedef struct {
    int64_t first, count;
} element_range;

typedef struct {
    parameter_group *group;
    parameter_role role;
    bool split;
    dtype type;          /* of the values */
    int64_t count;       /* of elements, padded so that the replicas can hold equal ranges */
    int64_t used;        /* without that last padding, so the same under any number of replicas */
    int64_t flat_offset; /* where its gradient starts, among the gradients that do not stream */
    /* These two are whole, and on the device. If they stream, they are there only while their block runs. */
    void *values;
    float *gradient;
    /* The rest covers only the range that this rank holds. */
    element_range held;
    void *slots[SLOT_COUNT];
    slot_format formats[SLOT_COUNT];
    dtype saved_types[SLOT_COUNT]; /* the formats' types, or floats: see nn/store/quantized_state.h */
    void *rounded;    /* the weights in `type`, on the owner device; NULL if SLOT_WEIGHTS has that type itself */
    void *stored;     /* where the values stay between uses */
    bool accumulated; /* SLOT_GRADIENT has what earlier passes of this step gave */
} flat_buffer;

typedef struct {
    parameter_group *group;
    flat_buffer *flat_buffer;
    int64_t offset, rows;
    int64_t columns;       /* 0 for a vector */
    dtype type;            /* of what the ops read */
    parameter_split split; /* SPLIT_NONE in a process that is alone */
    int64_t whole_rows, whole_columns;
    bool is_splittable;  /* it is declared as split, whatever the number of ranks */
    bool is_quantized;   /* some view is; then a 4-bit `type` that was set before parameters_place stays */
    parameter_role role; /* starts as ROLE_MATRIX or ROLE_VECTOR; the model may change it while declaring */
} parameter;

struct parameter_group {
    bool frozen;
    bool tracked; /* frozen to the optimizer, yet part of the state: see nn/store/tracking.h */
    bool absent;  /* another process has it, or the files do: its views keep their names and shapes, and nothing is
                     stored */
    offload_level offload;
    size_t first_user; /* of the blocks that list it; backward is done with it after that one */
    bool stays;        /* blocks that do not list it use it too, so it cannot stream */
    table_home table_home;
    table_source *source; /* of the rows, under TABLE_IN_FILES */
    VECTOR(parameter *) members;
    /* From parameters_place on. */
    flat_buffer flat_buffers[8];
    int flat_buffer_count;
    bool sharded, streams_values, streams_gradient;
    device *owner_device;
    int64_t count, flat_offset; /* the range of its gradients among those that do not stream */
    float *advanced;            /* a tracked group's copy, on the device */
};

#define EACH_FLAT_BUFFER(each, group)                                        \
    for (__typeof__(&(group)->flat_buffers[0]) each = (group)->flat_buffers; \
         each < (group)->flat_buffers + (group)->flat_buffer_count; each++)

typedef enum {
    INIT_NORMAL, /* with the model's deviation, times `gain` */
    INIT_ZEROS,
    INIT_ONES,
    INIT_STANDARD_NORMAL,
    INIT_UNIFORM,   /* within `gain` / sqrt(columns) */
    INIT_LOG_RATE,  /* the logarithm of a decay rate that is uniform from 0.01 to 16 */
    INIT_SINUSOIDS, /* a row is a position, and its columns are sines and cosines in turn */
} view_init;

typedef struct {
    char *name;         /* under which it is saved */
    char *base_name;    /* in the files of the model that training starts from; NULL for an adapter's tensor */
    char *memory_name;  /* in transformers, if that is not `base_name`; else NULL */
    bool is_alias;      /* a second name under which another view's weights are saved */
    bool of_classifier; /* a classification head's, which those files may lack, and which trains beside an adapter */
    parameter *owner;
    int64_t first_row, rows;
    int64_t slabs;   /* if not 0, the shape is [slabs, rows / slabs, columns], without the last for a vector */
    int64_t kernel;  /* if not 0, it is [rows, columns / kernel^2, kernel, kernel] */
    bool is_counter; /* it is [], and files may lack it */
    view_init init;
    float gain;
    float cutoff;       /* if not 0, INIT_NORMAL draws again until it is within this many deviations */
    int64_t zeroed_row; /* of a padding token in the whole tensor, or -1 */
    int64_t whole_rows;
    rank_piece piece;
    bool inputs_first; /* files of floats have each slab as [inputs, outputs] */
    bool turned;       /* and its parameter has the transpose; see parameters_turn */
    bool quantized;    /* its values are those of 4-bit blocks; see nn/store/quantized_weights.h */
} tensor_view;

/* Where the frozen weights lie. */
typedef struct {
    /* Of the matrices. A float type applies under fp32 only, since a 16-bit precision stores them in its own. A
     * quantised type applies under any precision, to each ROLE_MATRIX parameter whose rows are whole blocks. */
    dtype type;
    void *shared;   /* host memory of `frozen_bytes`, or NULL for the device's own */
    bool read_only; /* another process fills it */
    /* For models/quantization.h: */
    bool to_nf4;                   /* the matrices that the files have as floats are quantised as they are read */
    const json_t *quantized_views; /* the type of each that the files have quantised, by its base name; or NULL */
} frozen_home;

typedef struct {
    device *device;
    parallel_rank place;
    sharding sharding;
    VECTOR(parameter_group *) groups;
    VECTOR(tensor_view) views;
    parameter_group *tracked; /* among the groups; or NULL */
    /* From parameters_place on. */
    frozen_home frozen;
    device *host;         /* counts and updates what is offloaded; NULL if nothing is */
    int64_t flat_count;   /* of the gradients that do not stream, with padding */
    int64_t frozen_bytes; /* on the device */
    VECTOR(void *) pinned;
} parameter_store;

/* Declaring. Everything belongs to the store. */
parameter_group *parameters_add_group(parameter_store *store);
/* A new parameter has no rows yet: each view adds its own. */
parameter *parameters_add(parameter_group *group, int64_t columns);
/* The same, split over the tensor-parallel group. `columns`, and the `rows` of its views, are the whole tensors'. */
parameter *parameters_add_split(const parameter_store *store, parameter_group *group, int64_t columns,
                                parameter_split split);
tensor_view *parameters_add_view(parameter_store *store, parameter *owner, int64_t rows, view_init init,
                                 const char *name_format, ...) PRINTF_LIKE(5);
/* For a view of a parameter that is split by rows: each rank takes its share of each of these sections instead. The
 * number of ranks must divide them all. */
void parameters_cut_view(const parameter_store *store, tensor_view *view, row_sections sections);

/* Transposes each slab of a frozen parameter that has this one view. The view's shape stays that of its files. */
void parameters_turn(const parameter_store *store, tensor_view *view);

/* Ends the declaring, and allocates the weights as zeros. */
void parameters_place(parameter_store *store, frozen_home frozen);
/* Gives every flat buffer that trains a zeroed gradient. Returns where the gradients on the device start. Unless
 * something streams they are flat_count floats, for which the caller may give the memory as `shared`. */
float *parameters_allocate_gradient(parameter_store *store, float *shared);
/* Allocates, as zeros, the slots that the flat buffers' `formats` name. */
void parameters_allocate_state(parameter_store *store);
/* For a step whose update is skipped. */
void parameters_clear_gradient(parameter_store *store);
void parameters_free(parameter_store *store);

int64_t parameters_count(const parameter_store *store, bool with_frozen); /* of the whole model, without padding */
/* What a checkpoint holds for the tensors that train: their weights, and the optimizer's state. */
int64_t parameters_state_bytes(const parameter_store *store);
/* This rank's term of a hash of the state's weights. The terms of a host's trainers add up, modulo 2^64, to the same
 * figure under any layout. It waits for the device. */
uint64_t parameters_hash(const parameter_store *store);
/* This rank's term of the sum of SLOT_GRADIENT's squares. It waits for the device. */
double parameters_square_sum(const parameter_store *store);

/* Where this rank's share of `whole` things starts, and its size. Shares differ by at most one. */
static inline int64_t rank_first(parallel_rank place, int64_t whole) {
    return whole * place.rank / MAX(place.size, 1);
}

static inline int64_t rank_share(parallel_rank place, int64_t whole) {
    return whole * (place.rank + 1) / MAX(place.size, 1) - rank_first(place, whole);
}

/* Whether this rank counts its range in a norm, a hash or a snapshot. Where several hold one range, the first does. */
static inline bool flat_buffer_is_own(const parameter_store *store, const flat_buffer *self) {
    return (self->split || store->place.rank == 0) && (self->group->sharded || store->sharding.replica.rank == 0);
}

/* The address of an element in a state slot, counted from the start of the held range; NULL without that slot. */
static inline void *flat_buffer_slot_at(const flat_buffer *self, state_slot which, int64_t index) {
    return self->slots[which] ? dtype_at(self->formats[which].type, self->slots[which], index) : NULL;
}

/* The room that an array of the store takes, so that the next one is aligned for any kernel. */
static inline int64_t aligned_bytes(dtype type, int64_t count) {
    return round_up(dtype_bytes(type, count), 256);
}

static inline bool flat_buffer_is_stored_on_host(const flat_buffer *self) {
    return self->group->streams_values && self->group->offload == OFFLOAD_ALL;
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

/* The gradient that the ops add to, and the values that they read. Each is NULL where there is none. Look them up at
 * each use and never keep them, because a group's storage may move. */
static inline float *parameter_gradient(const parameter *self) {
    return parameter_trains(self) && self->flat_buffer->gradient ? self->flat_buffer->gradient + self->offset : NULL;
}

static inline const void *parameter_values(const parameter *self) {
    return self ? dtype_at(self->type, self->flat_buffer->values, self->offset) : NULL;
}

static inline bool view_trains(const tensor_view *view) {
    return parameter_trains(view->owner);
}

/* Whether a checkpoint holds it. */
static inline bool view_is_state(const tensor_view *view) {
    return view_trains(view) || view->owner->group->tracked;
}

static inline slot_format view_format(const tensor_view *view, state_slot which) {
    return view->is_alias && which != SLOT_WEIGHTS ? (slot_format){0} : view->owner->flat_buffer->formats[which];
}

static inline dtype view_saved_type(const tensor_view *view, state_slot which) {
    return view->owner->flat_buffer->saved_types[which];
}

int64_t view_elements(const tensor_view *view);
int64_t view_whole_elements(const tensor_view *view);
json_t *view_shape(const tensor_view *view); /* of the whole tensor */
/* Where the piece starts in its flat buffer. */
int64_t view_offset(const tensor_view *view);
/* The range of this rank's piece that this process must give values to. It may be empty, and holds for every slot. */
element_range view_to_fill(const parameter_store *store, const tensor_view *view);
/* The range that this rank counts and saves. Over all of a host's trainers, these ranges tile the whole tensor. */
element_range view_own(const parameter_store *store, const tensor_view *view);

/* The rest is about elements [first, first + count) of this rank's piece, which the rank must hold. */

/* Where they lie in a state slot, on the group's owner device. */
void *view_slot(const tensor_view *view, state_slot which, int64_t first, int64_t count);
/* Copies them to the host in the slot's saved type, as device_fetch does. The view must be part of the state. */
void view_fetch(const parameter_store *store, device_stream stream, const tensor_view *view, state_slot which,
                int64_t first, int64_t count, void *host);
/* Sets them from floats, and overwrites `host`. New weights reach the ops only after shard_prefetch_publish. */
void view_write(parameter_store *store, const tensor_view *view, state_slot which, int64_t first, int64_t count,
                float *host);
/* Sets them from whole blocks of the type that the ops read. */
void view_write_values(parameter_store *store, const tensor_view *view, int64_t first, int64_t count, const void *host);
/* Sets them, bit for bit, in a slot of the optimizer's state. `host` has the slot's own type. */
void view_write_stored(const tensor_view *view, state_slot which, int64_t first, int64_t count, const void *host);
