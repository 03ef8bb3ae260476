#include "field_survey.h"

#include "fields.h"

/* Values are judged in windows of so many. Fewer different ones than FEWEST_DIFFERENT may well be tags. */
enum { WINDOW_VALUES = 1000, FEWEST_DIFFERENT = 8 };

struct surveyed_field {
    char *path, *advice;
    char *first_place; /* FILE:LINE of the window's first value that has words, or NULL */
    bool had_window;   /* a full one, after which a partial one is too small a sample */
    size_t values, different;
    uint64_t words[WINDOW_VALUES];
};

void short_values_free(short_values *self) {
    free(self->values.items);
    json_decref(self->advice);
}

/* NULL once there are too many fields, as where an object's keys are themselves data. */
static surveyed_field *field_of(field_survey *self, const short_values *found, const char *path) {
    EACH (each, self)
        if (text_equal((*each)->path, path))
            return *each;
    if (self->count == MOST_IGNORED_FIELDS)
        return NULL;
    surveyed_field *added = NEW(surveyed_field);
    added->path = text_copy(path);
    added->advice = text_copy(json_get_text(found->advice, path));
    PUSH(self, added);
    return added;
}

static bool judge(const surveyed_field *seen, error *err) {
    return seen->different < FEWEST_DIFFERENT || 2 * seen->different <= seen->values ||
           fail(err, ERR_INPUT,
                "%s: `%.100s` would not be used, and is text and no tag, since %zu of %zu values are different words; "
                "%s",
                seen->first_place, seen->path, seen->different, seen->values, seen->advice);
}

static void add_words(surveyed_field *seen, const short_value *value, const char *file) {
    for (size_t i = 0; i < seen->different; i++)
        if (seen->words[i] == value->words)
            return;
    if (!seen->different) {
        free(seen->first_place);
        seen->first_place = text_format("%s:%" PRId64, file, value->line);
    }
    seen->words[seen->different++] = value->words;
}

bool field_survey_add(field_survey *self, const short_values *found, const char *file, error *err) {
    EACH (value, &found->values) {
        surveyed_field *seen = field_of(self, found, value->path);
        if (!seen)
            continue;
        if (value->words)
            add_words(seen, value, file);
        if (++seen->values < WINDOW_VALUES)
            continue;
        if (!judge(seen, err))
            return false;
        seen->had_window = true;
        seen->values = seen->different = 0;
    }
    return true;
}

bool field_survey_finish(const field_survey *self, error *err) {
    EACH (seen, self)
        if (!(*seen)->had_window && !judge(*seen, err))
            return false;
    return true;
}

void field_survey_free(field_survey *self) {
    EACH (seen, self) {
        free((*seen)->path);
        free((*seen)->advice);
        free((*seen)->first_place);
        free(*seen);
    }
    free(self->items);
    *self = (field_survey){0};
}
