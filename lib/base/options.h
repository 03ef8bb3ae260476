/* Options, declared once in a table beside the code that reads them. The table gives parsing, validation, --help,
 * --describe and the reference page.
 *
 *     #define AT(field) OPTION_AT(settings, field)
 *     {"lr", AT(lr), .fallback = "3e-4", .help = "Peak learning rate."},
 *
 * The field's C type is the option's type: int64_t, double, bool, const char *, int (an index into `choices`),
 * text_list, number_list, step_amount or interval. */
#pragma once

#include "base/json.h"
#include "base/text.h"

/* What an int64_t or a double holds when it is unset, or given as its `word`. Other unset fields hold zeros. */
enum { OPTION_UNSET = -1 };

typedef struct {
    int count;
    double items[3];
} number_list;

/* A number of steps, or a percentage of the run. */
typedef struct {
    double value;
    bool percent;
} step_amount;

typedef struct {
    enum { EVERY_NEVER, EVERY_STEPS, EVERY_EPOCHS, EVERY_SECONDS } unit;
    double length;
} interval;

bool interval_parse(const char *text, interval *out);
/* A number of bytes, or of K, M, G or T, which are powers of 1024 and may be followed by B or iB. */
bool size_parse(const char *text, int64_t *bytes);

typedef enum {
    OPTION_INTEGER,
    OPTION_REAL,
    OPTION_FLAG,
    OPTION_TEXT,
    OPTION_CHOICE,
    OPTION_LIST,
    OPTION_NUMBERS,
    OPTION_AMOUNT,
    OPTION_INTERVAL
} option_type;

/* What a resumed run may do with the key. */
typedef enum {
    RESUME_FIXED,   /* keep its value */
    RESUME_FREE,    /* change it */
    RESUME_LENGTH,  /* change it, which continues a finished run */
    RESUME_CONTENT, /* name other files, as long as the stage finds the same fingerprint */
} option_resume;

typedef struct {
    const char *name; /* "run.NAME" for a key of [run] */
    struct {
        option_type type;
        size_t offset;
    } place;
    const char *fallback; /* NULL leaves it unset */
    double min, max;      /* of numbers; a max of 0 is none */
    const char *word;     /* accepted in place of an integer, such as "auto" */
    const char *choices;  /* "a|b|c" */
    const char *form;     /* how to write a number_list, "A,B" or "A/B/C": its separator and greatest length */
    const char *clears;   /* the key that overriding this one on the command line resets */
    /* A key of the supervisor's, such as run.key, which is refused unless an option that uses it is set. */
    const char *uses;
    option_resume resume;
    bool training_only; /* `gradpipe eval` refuses it */
    bool per_host;      /* the hosts of one run may differ in it */
    bool local;         /* a resume keeps it only if it was given, and not in a copy of the run folder: it concerns this
                           machine, or names a program, a folder to write to or an address */
    bool defines_weights; /* a checkpoint means nothing under another value, so a branch cannot change it either */
    bool peers_agree;     /* all peers of a swarm must have the same value */
    const char *help;
} option;

/* clang-format off */
#define OPTION_AT(type, field) \
    .place = {_Generic(((type *)0)->field, int64_t: OPTION_INTEGER, double: OPTION_REAL, bool: OPTION_FLAG, \
                       const char *: OPTION_TEXT, int: OPTION_CHOICE, text_list: OPTION_LIST, \
                       number_list: OPTION_NUMBERS, step_amount: OPTION_AMOUNT, interval: OPTION_INTERVAL), \
              offsetof(type, field)}
/* clang-format on */

/* A table, ended by a zeroed row, and the struct that it fills. Lists of groups also end with a zeroed one. */
typedef struct {
    const option *rows;
    void *values;
} option_group;

#define EACH_OPTION(group, row, groups)                              \
    for (const option_group *group = (groups); group->rows; group++) \
        for (const option *row = group->rows; row->name; row++)

/* Reads `--name=value`, `--name value` and bare flags. Other words go to `words`, or are refused if that is NULL.
 * With `words`, an option that is given twice is refused.
 * `values`, unless NULL, gets an object with every option's value in one canonical spelling (null if unset).
 * Every option's field is written, whatever it held. Texts borrow from the arguments. */
bool options_parse(const option_group *groups, int count, char **arguments, text_list *words, json_t **values,
                   error *err);

/* Whether the option's field holds another value than parsing gives it by default. */
bool option_is_changed(const option *row, const void *values);

json_t *options_describe(const option_group *groups);
void options_print_help(const option_group *groups);

/* The start of a small command: handles --help, and wants one word for each of `operands` ("RUN OUT"), more if that
 * ends in "...". On anything else it prints why and exits. argv[0] is the command's name. */
text_list options_command(int argc, char **argv, const char *operands, const char *summary, const option *rows,
                          void *values);
/* The same, for a command that must know which options were given: `spelled` is options_parse's `values`. */
text_list options_command_values(int argc, char **argv, const char *operands, const char *summary, const option *rows,
                                 void *values, json_t **spelled);
