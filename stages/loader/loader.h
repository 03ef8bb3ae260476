/* What the loader's files share: dataset.c makes the rows, labels.c settles the classes, report.c tells of the data,
 * serve.c deals the rows to trainers and show.c prints them. source_steps.h streams them from a command instead.
 * images.c has what differs when the rows are images. */
#pragma once

#include "image_pool.h"
#include "order.h"
#include "parts.h"
#include "source_steps.h"

enum { TASK_CAUSAL_LM, TASK_CLASSIFY, TASK_IMAGE };
enum { PACK_AUTO, PACK_TRUE, PACK_FALSE };
enum { BAD_RECORD_STOP, BAD_RECORD_SKIP };

typedef struct {
    text_list sources[SPLIT_COUNT], mix, classes;
    const char *tokenizer, *text_field, *label_field, *prompt_field, *response_field, *cache, *source;
    int64_t seed, steps, epochs, synthetic_rows, batch, micro_batch, seq_len, workers, image_size;
    number_list split;
    bool shuffle, drop_last;
    int task, pack, too_long, on_bad_record, augment;
} loader_settings;

/* The option that names each split's files. */
extern const char *const source_keys[SPLIT_COUNT];
bool sources_are_synthetic(const text_list *sources);

typedef struct {
    stage *stage;
    loader_settings settings;
    int64_t vocabulary, pass_tokens, replicas; /* the model's */
    int64_t max_positions, reserved_positions; /* the first is what the second leaves for a row */
    tokenizer *tokenizer;                      /* NULL if there is none */
    chat_template *chat;                       /* NULL if there is none, which `no_chat` explains */
    error no_chat;
    part_list parts[SPLIT_COUNT]; /* by the option that names them */
    class_list classes;           /* empty unless it classifies */
    text_list tasks, files;       /* by a batch's indices; either may be empty, and then batches have no such array */
    split_rows splits[SPLIT_COUNT];
    row_shape shape; /* over all splits */
    bool packs;      /* some training rows */
    bool has_chats;
    row_order order;
    source_steps *source; /* in place of the training split and its order, or NULL */
    int32_t source_task;
    image_framing framing;           /* its size is 0 for text */
    image_pool *pool;                /* while it serves images */
    int64_t ring_offset, ring_bytes; /* the part of its segment that it has reserved */
} loader;

/* Or of unknown length. */
bool loader_is_endless(const loader *self);

/* Fills in everything from the tokenizer on, and publishes the fact `tokenizer`. */
bool loader_read_data(loader *self, error *err);

/* Refuses the keys of the other kind of model, and fills in `framing`. */
bool loader_settle_images(loader *self, const json_t *model, error *err);
bool loader_read_images(loader *self, data_split key, const char *cache_folder, data_part *part, error *err);
/* Puts the figures for `gradpipe check` in terms of images. */
void loader_report_images(const loader *self, json_t *report);

bool loader_check_classes(const loader_settings *settings, error *err);
/* Before any data is read: the classes that the model or the settings name, if they do. */
bool loader_take_known_classes(loader *self, error *err);
/* Otherwise, once the parts of `key` are read: the labels that they hold. */
bool loader_find_classes(loader *self, data_split key, error *err);
/* A stream cannot be surveyed, so its classes must be known beforehand. */
bool loader_require_classes(loader *self, error *err);
/* Lets the part's rows give class ids. */
void loader_number_labels(const loader *self, data_part *part);

/* FILE:LINE of a note that has `file` and `line`, or of a part's record. */
file_path loader_note_place(const json_t *note);
file_path loader_record_place(const data_part *part, int64_t index);
/* Figures for `gradpipe check`, over all splits. */
json_t *loader_count_records(const loader *self);
/* Records of what was skipped or cut, or may not be as was meant. */
void loader_warn(loader *self);

/* The most rows that one trainer gets in a step. */
int64_t loader_share(const loader *self);
bool loader_prepare_ring(loader *self, error *err);
bool loader_serve(loader *self, error *err);

bool loader_show(const loader *self, error *err);
/* The `index`th row of the first epoch, whose class is `label`. */
bool loader_show_image(const loader *self, int64_t index, int32_t label, error *err);
