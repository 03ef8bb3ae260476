#include "base/options.h"

#include <math.h>
#include <stdio.h>
#include <strings.h>

/* A finite decimal number at the start of `text`; *rest is what follows it and any spaces. */
static bool leading_number(const char *text, double *value, const char **rest) {
    char *end;
    *value = strtod(text, &end);
    *rest = end + strspn(end, " ");
    return end > text && isfinite(*value) && strcspn(text, "xX") >= (size_t)(end - text);
}

static bool is_whole(double value) {
    return value == floor(value) && fabs(value) < 0x1p53;
}

bool size_parse(const char *text, int64_t *bytes) {
    static const char units[] = "KMGT";
    char *end;
    double size = strtod(text, &end);
    const bool is_decimal = end > text && strspn(text, "0123456789.") == (size_t)(end - text);
    end += strspn(end, " ");
    const char *unit = *end ? strchr(units, *end & ~0x20) : NULL;
    if (unit && *unit)
        size = ldexp(size, 10 * (int)(unit - units + 1)), end += 1 + text_equal(end + 1, "iB");
    *bytes = size >= 1 && size < 0x1p62 ? (int64_t)size : 0;
    return is_decimal && *bytes > 0 && (!*end || text_equal(end, "B"));
}

bool interval_parse(const char *text, interval *out) {
    static const struct {
        const char *suffix;
        interval each;
    } units[] = {{"", {EVERY_STEPS, 1}},        {"steps", {EVERY_STEPS, 1}},  {"epoch", {EVERY_EPOCHS, 1}},
                 {"epochs", {EVERY_EPOCHS, 1}}, {"s", {EVERY_SECONDS, 1}},    {"m", {EVERY_SECONDS, 60}},
                 {"h", {EVERY_SECONDS, 3600}},  {"d", {EVERY_SECONDS, 86400}}};
    *out = (interval){text_equal(text, "epoch") ? EVERY_EPOCHS : EVERY_NEVER, 1};
    double count;
    const char *suffix;
    if (!leading_number(text, &count, &suffix))
        return text_equal(text, "epoch") || text_equal(text, "never");
    for (size_t i = 0; i < COUNT(units); i++)
        if (text_equal(suffix, units[i].suffix))
            *out = (interval){units[i].each.unit, count * units[i].each.length};
    return out->unit != EVERY_NEVER && count > 0 && isfinite(out->length) &&
           (out->unit == EVERY_SECONDS || is_whole(count));
}

static bool in_range(const option *row, double value) {
    return value >= row->min && (row->max == 0 || value <= row->max);
}

/* Each reader fills `out`, writes the canonical spelling, and says whether the text was acceptable. */

static bool read_integer(const option *row, const char *text, void *out, buffer *canonical) {
    double value;
    const char *rest;
    if (text_equal(text, row->word)) {
        *(int64_t *)out = OPTION_UNSET;
        buffer_print(canonical, "%s", text);
        return true;
    }
    if (!leading_number(text, &value, &rest) || *rest || !is_whole(value) || !in_range(row, value))
        return false;
    *(int64_t *)out = (int64_t)value;
    buffer_print(canonical, "%" PRId64, (int64_t)value);
    return true;
}

static bool read_real(const option *row, const char *text, void *out, buffer *canonical) {
    const char *rest;
    if (!leading_number(text, out, &rest) || *rest)
        return false;
    buffer_print(canonical, "%s", figure_exact(*(double *)out).text);
    return in_range(row, *(double *)out);
}

static bool read_flag(const option *row, const char *text, void *out, buffer *canonical) {
    (void)row;
    *(bool *)out = strcasecmp(text, "true") == 0;
    buffer_print(canonical, "%s", *(bool *)out ? "true" : "false");
    return *(bool *)out || strcasecmp(text, "false") == 0;
}

static bool read_text(const option *row, const char *text, void *out, buffer *canonical) {
    (void)row;
    *(const char **)out = text;
    buffer_print(canonical, "%s", text);
    return true;
}

static bool read_choice(const option *row, const char *text, void *out, buffer *canonical) {
    text_list choices = text_split(row->choices, '|');
    EACH (choice, &choices) {
        if (strcasecmp(*choice, text) == 0) {
            *(int *)out = (int)(choice - choices.items);
            buffer_print(canonical, "%s", *choice);
        }
    }
    text_list_free(&choices);
    return canonical->count > 0;
}

static bool read_list(const option *row, const char *text, void *out, buffer *canonical) {
    (void)row;
    text_list pieces = text_split(text, ','), *list = out;
    EACH (piece, &pieces) {
        if (!**piece)
            continue;
        buffer_print(canonical, "%s%s", list->count ? ", " : "", *piece);
        PUSH(list, text_copy(*piece));
    }
    text_list_free(&pieces);
    return list->count > 0;
}

static bool read_numbers(const option *row, const char *text, void *out, buffer *canonical) {
    char separator = *strpbrk(row->form, ",/");
    text_list pieces = text_split(text, separator), slots = text_split(row->form, separator);
    number_list *list = out;
    bool ok = pieces.count >= 2 && pieces.count <= slots.count;
    for (list->count = 0; ok && (size_t)list->count < pieces.count; list->count++) {
        if (list->count)
            buffer_append(canonical, &separator, 1);
        ok = read_real(row, pieces.items[list->count], &list->items[list->count], canonical);
    }
    text_list_free(&pieces);
    text_list_free(&slots);
    return ok;
}

static bool read_amount(const option *row, const char *text, void *out, buffer *canonical) {
    (void)row;
    step_amount *amount = out;
    const char *rest;
    if (!leading_number(text, &amount->value, &rest) || amount->value < 0)
        return false;
    amount->percent = text_equal(rest, "%");
    buffer_print(canonical, "%s%s", figure_exact(amount->value).text, rest);
    return amount->percent ? amount->value <= 100 : !*rest && is_whole(amount->value);
}

static bool read_interval(const option *row, const char *text, void *out, buffer *canonical) {
    (void)row;
    buffer_print(canonical, "%s", text);
    return interval_parse(text, out);
}

static const struct {
    const char *name, *expects;
    bool (*read)(const option *, const char *, void *, buffer *);
    size_t bytes;
} types[] = {
    [OPTION_INTEGER] = {"integer", "a whole number", read_integer, sizeof(int64_t)},
    [OPTION_REAL] = {"real", "a number", read_real, sizeof(double)},
    [OPTION_FLAG] = {"flag", "true or false", read_flag, sizeof(bool)},
    [OPTION_TEXT] = {"text", "text", read_text, sizeof(const char *)},
    [OPTION_CHOICE] = {"choice", "one of", read_choice, sizeof(int)},
    [OPTION_LIST] = {"list", "a list with commas", read_list, sizeof(text_list)},
    [OPTION_NUMBERS] = {"numbers", "numbers", read_numbers, sizeof(number_list)},
    [OPTION_AMOUNT] = {"amount", "steps or a percentage", read_amount, sizeof(step_amount)},
    [OPTION_INTERVAL] = {"interval", "steps, a time (30s, 10m, 2h), epoch, 10epochs or never", read_interval,
                         sizeof(interval)},
};

static char *expectation(const option *row) {
    buffer out = {0};
    buffer_print(&out, "%s", types[row->place.type].expects);
    for (const char *at = row->choices; at && *at; at++)
        buffer_print(&out, "%s%.*s", at == row->choices ? " " : *at == '|' ? ", " : "", *at != '|', at);
    if (row->max != 0)
        buffer_print(&out, " from %.15g to %.15g", row->min, row->max);
    else if (row->place.type == OPTION_INTEGER || row->place.type == OPTION_REAL)
        buffer_print(&out, " from %.15g", row->min);
    if (row->form)
        buffer_print(&out, " written as %s", row->form);
    if (row->word)
        buffer_print(&out, ", or %s", row->word);
    return out.items;
}

static void *field_of(const option_group *group, const option *row) {
    return (char *)group->values + row->place.offset;
}

static void unset(const option *row, void *field) {
    memset(field, 0, types[row->place.type].bytes);
    if (row->place.type == OPTION_INTEGER)
        *(int64_t *)field = OPTION_UNSET;
    if (row->place.type == OPTION_REAL)
        *(double *)field = OPTION_UNSET;
}

/* Replaces what the field holds, which must be a value or unset. */
static bool assign(const option_group *group, const option *row, const char *text, json_t *values, error *err) {
    void *out = field_of(group, row);
    if (row->place.type == OPTION_LIST)
        text_list_free(out);
    unset(row, out);
    buffer canonical = {0};
    bool ok = !text || types[row->place.type].read(row, text, out, &canonical);
    json_object_set_new(values, row->name, json_text(canonical.items));
    free(canonical.items);
    if (ok)
        return true;
    char *expected = expectation(row);
    error_set(err, ERR_INPUT, "expected %s, not \"%s\"", expected, text);
    free(expected);
    return blame(err, row->name);
}

/* Reads the flag at arguments[*at], and its value if that is the next word. */
static bool read_argument(const option_group *groups, int count, char **arguments, int *at, json_t *values,
                          json_t *seen, error *err) {
    const char *word = arguments[*at], *name = word + strspn(word, "-"), *equals = strchrnul(name, '=');
    char key[64];
    snprintf(key, sizeof key, "%.*s", (int)(equals - name), name);
    nearest_name nearest = {.wanted = key};
    EACH_OPTION (group, row, groups) {
        nearest_offer(&nearest, row->name);
        if (!text_equal(row->name, key) && !(word[1] != '-' && !key[1] && key[0] == row->name[0]))
            continue;
        if (json_object_get(seen, row->name))
            return fail_key(err, row->name, "is given twice");
        json_object_set_new(seen, row->name, json_true());
        if (*equals)
            return assign(group, row, equals[1] ? equals + 1 : row->fallback, values, err);
        if (row->place.type == OPTION_FLAG)
            return assign(group, row, "true", values, err);
        return ++*at < count ? assign(group, row, arguments[*at], values, err)
                             : fail_key(err, row->name, "needs a value");
    }
    return nearest.best ? fail(err, ERR_INPUT, "unknown option %s; did you mean --%s?", word, nearest.best)
                        : fail(err, ERR_INPUT, "unknown option %s", word);
}

bool options_parse(const option_group *groups, int count, char **arguments, text_list *words, json_t **values,
                   error *err) {
    /* For a stage, a later option overrides an earlier one. A user's command refuses the repeat, since one value would
     * be lost. */
    json_t *canonical = json_object(), *seen = words ? json_object() : NULL;
    EACH_OPTION (group, row, groups) {
        unset(row, field_of(group, row));
        CHECK(assign(group, row, row->fallback, canonical, err));
    }
    bool ok = true;
    for (int at = 0; ok && at < count; at++) {
        if (arguments[at][0] == '-' && arguments[at][1])
            ok = read_argument(groups, count, arguments, &at, canonical, seen, err);
        else if (words)
            PUSH(words, text_copy(arguments[at]));
        else
            ok = fail(err, ERR_INPUT, "unexpected argument \"%s\"", arguments[at]);
    }
    json_decref(seen);
    if (ok && values)
        *values = canonical;
    else
        json_decref(canonical);
    return ok;
}

typedef union {
    int64_t integer;
    double real;
    bool flag;
    const char *text;
    int choice;
    text_list list;
    number_list numbers;
    step_amount amount;
    interval every;
} option_value;

static bool values_equal(option_type type, const option_value *a, const option_value *b) {
    bool same = true;
    switch (type) {
    case OPTION_INTEGER:
        return a->integer == b->integer;
    case OPTION_REAL:
        return a->real == b->real;
    case OPTION_FLAG:
        return a->flag == b->flag;
    case OPTION_TEXT:
        return a->text == b->text || text_equal(a->text, b->text);
    case OPTION_CHOICE:
        return a->choice == b->choice;
    case OPTION_LIST:
        for (size_t i = 0; i < MIN(a->list.count, b->list.count); i++)
            same &= text_equal(a->list.items[i], b->list.items[i]);
        return same && a->list.count == b->list.count;
    case OPTION_NUMBERS:
        for (int i = 0; i < a->numbers.count; i++)
            same &= a->numbers.items[i] == b->numbers.items[i];
        return same && a->numbers.count == b->numbers.count;
    case OPTION_AMOUNT:
        return a->amount.value == b->amount.value && a->amount.percent == b->amount.percent;
    default:
        return a->every.unit == b->every.unit && a->every.length == b->every.length;
    }
}

bool option_is_changed(const option *row, const void *values) {
    const option_type type = row->place.type;
    option_value usual = {.numbers = {0}}, given = usual;
    memcpy(&given, (const char *)values + row->place.offset, types[type].bytes);
    option alone = *row;
    alone.place.offset = 0;
    unset(row, &usual);
    CHECK(assign(&(option_group){&alone, &usual}, &alone, row->fallback, NULL, &(error){0}));
    const bool same = values_equal(type, &given, &usual);
    if (type == OPTION_LIST)
        text_list_free(&usual.list);
    return !same;
}

json_t *options_describe(const option_group *groups) {
    static const char *const resumes[] = {"fixed", "free", "length", "content"};
    json_t *list = json_array();
    EACH_OPTION (group, row, groups) {
        char *expected = expectation(row);
        json_array_append_new(list, json_build("{ss ss ss ss? ss ss* ss* sb sb sb ss}", "name", row->name, "type",
                                               types[row->place.type].name, "expects", expected, "default",
                                               row->fallback, "resume", resumes[row->resume], "clears", row->clears,
                                               "uses", row->uses, "training_only", row->training_only, "per_host",
                                               row->per_host, "local", row->local, "help", row->help));
        if (row->defines_weights)
            json_object_set_new(json_array_get(list, json_array_size(list) - 1), "defines_weights", json_true());
        free(expected);
    }
    return list;
}

void options_print_help(const option_group *groups) {
    EACH_OPTION (group, row, groups) {
        char *expected = expectation(row);
        printf("  --%s", row->name);
        if (row->place.type != OPTION_FLAG || !text_equal(row->fallback, "false"))
            printf("  (%s%s%s)", expected, row->fallback ? "; default " : "", row->fallback ? row->fallback : "");
        printf("\n      %s\n", row->help);
        free(expected);
    }
}

text_list options_command(int argc, char **argv, const char *operands, const char *summary, const option *rows,
                          void *values) {
    return options_command_values(argc, argv, operands, summary, rows, values, NULL);
}

text_list options_command_values(int argc, char **argv, const char *operands, const char *summary, const option *rows,
                                 void *values, json_t **spelled) {
    const option_group groups[] = {{rows, values}, {0}};
    char usage[256];
    snprintf(usage, sizeof usage, "usage: gradpipe %s%s%s%s", argv[0], *operands ? " " : "", operands,
             rows && rows->name ? " [options]" : "");
    for (int i = 1; i < argc; i++) {
        if (text_equal(argv[i], "--help") || text_equal(argv[i], "-h")) {
            printf("%s\n\n%s\n\n", usage, summary);
            options_print_help(groups);
            exit(0);
        }
    }
    text_list words = {0}, slots = text_split(operands, ' ');
    size_t wanted = 0;
    EACH (slot, &slots)
        wanted += **slot && **slot != '[';
    text_list_free(&slots);
    error err;
    if (options_parse(groups, argc - 1, argv + 1, &words, spelled, &err)) {
        if (words.count == wanted || (words.count > wanted && strstr(operands, "...")))
            return words;
        error_set(&err, ERR_INPUT, "%s", usage);
    } else if (err.key[0]) {
        error_prefix(&err, "--%s", err.key);
    }
    char program[64];
    snprintf(program, sizeof program, "gradpipe %s", argv[0]);
    exit(error_print(program, &err));
}
