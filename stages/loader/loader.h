/* The loader's state, and what its top files do with it, in the order in which main.c calls them. The modules below
 * them have headers of their own, and know nothing of this one.
 *
 *   record     one example: a JSON object, a table's row, a document or an image. What goes to the logger is an event
 *   row        what the trainer gets: one record, or several that are packed. A chat may need several rows, and then
 *              has an entry in the corpus for each
 *   task       the sources that are written NAME=path with one name; they have a loss and a weight of their own
 *   part       the files that are read, split and packed together: a task, or sources without a name
 *   objective  what is learned from a record, as run.task says */
#pragma once

#include "settings.h"
#include "stages/loader/files/file_choice.h"
#include "stages/loader/images/pool.h"
#include "stages/loader/order/order.h"
#include "stages/loader/order/parts.h"
#include "stages/loader/source/source_steps.h"

typedef struct {
    stage *stage;
    loader_settings settings;
    int64_t vocabulary, pass_tokens, replicas; /* the model's */
    int64_t reserved_positions;                /* that a learned prompt takes */
    int64_t max_positions;                     /* that are left for a row */
    int64_t token_types;                       /* of a classifier's model; else 0 */
    tokenizer *tokenizer;                      /* NULL if there is none */
    json_t *added_tokens;                      /* for the fact `data`; or NULL */
    chat_template *chat;                       /* NULL if there is none, which `no_chat` explains */
    error no_chat;
    part_list parts[SPLIT_COUNT]; /* by the option that names them */
    ignored_files ignored;
    bool is_training_data[SPLIT_COUNT]; /* of a held-out key: it has just the records that are trained on */
    class_list classes;                 /* empty unless it classifies */
    text_list label_columns;            /* loader.label_field, if that may name several; in the order of the classes */
    bool is_of_earlier_run;             /* it goes on with the data of a classifier that has no loader.problem */
    bool leaves_head;                   /* the settings ask for other classes or another problem than the model's */
    text_list tasks, files; /* by a batch's indices; either may be empty, and then batches have no such array */
    split_rows splits[SPLIT_COUNT];
    row_shape shape; /* over all splits */
    bool packs;      /* some training rows */
    bool has_chats;
    file_path tokenizer_source;
    bool seq_len_may_grow; /* it was auto */
    classified_ending ending;
    bool drops_closing; /* so the exported tokenizer puts nothing after a text */
    row_order order;
    source_steps *source; /* in place of the training split and its order, or NULL */
    int32_t source_task;
    image_framing framing;           /* its size is 0 for text */
    image_pool *pool;                /* while it serves images */
    int64_t ring_offset, ring_bytes; /* the part of its segment that it has reserved */
} loader;

/* Whether the training rows have no end, or none that is known. */
bool loader_is_endless(const loader *self);

/* ---- images/images.c ---- */

/* Refuses the keys of the other kind of model, and fills in `framing`. */
bool loader_settle_images(loader *self, const json_t *model, error *err);

/* ---- order/dataset.c ---- */

/* Fills in everything from the tokenizer on, and publishes the fact `tokenizer`. */
bool loader_read_data(loader *self, error *err);

/* ---- order/held_out.c ---- */

/* Reads the files of all keys. Marks the training records that are held out too, and fills in `is_training_data`. */
bool loader_mark_held_out(loader *self, error *err);
/* Refuses training rows that have lost nearly all records to those marks, or that a stopped run was not trained on. */
bool loader_check_records_left(const loader *self, const data_part *part, const row_set *set, error *err);
/* Lets loader.source pass over held-out records, once it has given its first record and the held-out files are read. */
bool loader_hold_out_of_source(loader *self, error *err);

/* ---- order/defaults.c ---- */

/* Each settles its key if that is unset: the batch for so many training rows, and the epochs once there is an order. */
void loader_settle_batch(loader *self, int64_t rows);
void loader_settle_epochs(loader *self);

/* ---- inputs.c ---- */

/* Fills in `tokenizer` and `chat`, and `parts` and `tasks` without reading any data yet. */
bool loader_find_inputs(loader *self, error *err);
/* Reads the parts of `key`, unless that has been done for another split. */
bool loader_read_parts(loader *self, data_split key, error *err);
/* After the data is read, since an export needs a chat's template and end only if it was trained on chats. */
void loader_publish_tokenizer(const loader *self);
/* Among several tasks a record need not have the fields that the settings name, but some record must. */
bool loader_check_named_fields(const loader *self, error *err);
/* Whether the run has steps left to take, and was started by a version that read some records differently. */
bool loader_resumes_earlier_reading(const loader *self);
parse_rules loader_parse_rules(const loader *self);
file_path loader_cache_folder(const loader *self);

/* ---- order/branch_split.c ---- */

/* Fills in an unset `split` and `split_seed` from the run whose checkpoint or weights this one starts from. */
bool loader_settle_split(loader *self, error *err);

/* ---- order/stratify.c ---- */

/* Settles loader.stratify, once the split is settled. */
bool loader_settle_strata(loader *self, error *err);
/* Under that key, changes the records that a split draws from the part. */
void loader_stratify(const loader *self, data_part *part, data_split split, row_selection *selection);

/* ---- padding.c ---- */

/* Fills in `ending` and `drops_closing`, once the tokenizer is open. */
void loader_settle_padding(loader *self);
int64_t loader_batch_bytes(const loader *self, int64_t rows);
batch_builder loader_batch_builder(const loader *self, void *memory, int64_t rows);

/* ---- problem.c ---- */

/* Before any data is read: the problem that the model, the settings or a checkpoint names, if one does. */
bool loader_take_known_problem(loader *self, error *err);
/* Once the files and any known classes are found: clears `is_of_earlier_run` in a branch on other data. */
void loader_settle_reading(loader *self);
/* If no problem is known, before the parts of `key` are read: what their labels plainly are. */
bool loader_find_problem(loader *self, data_split key, error *err);

/* ---- labels.c ---- */

/* Before any data is read: the classes that the model or the settings name, if they do. */
bool loader_take_known_classes(loader *self, error *err);
/* Otherwise, once the parts of `key` are read: the labels that they hold. */
bool loader_find_classes(loader *self, data_split key, error *err);
/* A stream cannot be surveyed, so its classes must be known beforehand. */
bool loader_require_classes(loader *self, error *err);
/* Lets the part's rows give class ids, or values. */
bool loader_number_labels(const loader *self, data_part *part, error *err);

/* ---- prompts/held_out_prompts.c ---- */

/* For `gradpipe eval --score`, in place of any batch: leaves the prompts in the segment, and publishes the fact `data`.
 */
bool loader_publish_prompts(loader *self, error *err);

/* ---- report.c ---- */

/* Tells what was skipped, cut or left out, and what may not be as was meant. */
void loader_warn(loader *self);
/* Refuses a run that could not learn the token with which its chats end a turn. */
bool loader_check_turn_end(const loader *self, bool is_first_start, error *err);
/* Whether a classifier's records in the files of that key are pairs. A source is judged by the line last read. */
head_texts loader_texts(const loader *self, data_split split);
/* New figures for `gradpipe check`. */
json_t *loader_report(const loader *self, int64_t steps, int64_t micro_batch);

/* ---- unknown_tokens.c ---- */

/* Refuses to train or evaluate a classifier on text that its tokenizer cannot spell. */
bool loader_check_unknown_tokens(const loader *self, error *err);

/* ---- serve.c ---- */

/* The most rows that one trainer gets in a step. */
int64_t loader_share(const loader *self);
bool loader_prepare_ring(loader *self, error *err);
/* Until the run is over. */
bool loader_serve(loader *self, error *err);

/* ---- show.c and images/show.c ---- */

bool loader_show(const loader *self, error *err);
/* The `index`th row of the first epoch, whose class is `label`. */
bool loader_show_image(const loader *self, int64_t index, int32_t label, error *err);

/* ---- added_tokens.c ---- */

/* Once the tokenizer is open: replaces it by one that has run.add_tokens, and widens `vocabulary` for them. A
 * branch inherits its parent's. Refuses a tokenizer that lacks a token which the weights were tuned with. */
bool loader_add_tokens(loader *self, error *err);
/* Whether run.add_tokens can hold this token. */
bool loader_can_list_token(const char *token);
/* A new value for that key, as a run's identity spells it. `last` is one more token, or NULL. */
char *loader_list_tokens(const text_list *tokens, const char *last);
bool loader_adds_token(const loader *self, int32_t id);
