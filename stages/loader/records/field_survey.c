#include "field_survey.h"

#include "fields.h"

/* Values are judged in windows of so many. Fewer different ones than FEWEST_DIFFERENT may well be tags. */
enum { WINDOW_VALUES = 1000, FEWEST_DIFFERENT = 8 };

struct surveyed_field {
    char *path;
    json_t *advice;
    char *first_place; /* FILE:LINE of the window's first value that has words, or NULL */
    bool had_window;   /* a full one, after which a partial one is too small a sample */
    bool has_long_value;
    size_t values, different;
    uint64_t words[WINDOW_VALUES];

    /* The chats that have the field make a window of their own. */
    char *first_chat_place;
    bool had_chat_window;
    VECTOR(prompt_sample) samples;
};

void short_values_free(short_values *self) {
    free(self->values.items);
    free(self->of_chats.items);
    json_decref(self->advice);
}

/* NULL once there are too many fields, as where an object's keys are themselves data. */
static surveyed_field *field_of(field_survey *self, const short_values *found, const char *path) {
    EACH (each, &self->fields)
        if (text_equal((*each)->path, path))
            return *each;
    if (self->fields.count == MOST_IGNORED_FIELDS)
        return NULL;
    surveyed_field *added = NEW(surveyed_field);
    added->path = text_copy(path);
    added->advice = json_incref(json_object_get(found->advice, path));
    PUSH(&self->fields, added);
    return added;
}

/* Short values are more often names than lost text, so the advice for them starts with leaving them out. */
static bool judge(const surveyed_field *seen, error *err) {
    return seen->different < FEWEST_DIFFERENT || 2 * seen->different <= seen->values ||
           fail(err, ERR_INPUT,
                "%s: `%.100s` would not be used, and is text and no tag, since %zu of %zu values are different words; "
                "%s",
                seen->first_place, seen->path, seen->different, seen->values,
                json_get_text(seen->advice, seen->has_long_value ? "use_first" : "ignore_first"));
}

static bool judge_chats(const field_survey *self, surveyed_field *seen, error *err) {
    prompt_sharing sharing;
    return !shared_prompts_lack_input(seen->samples.items, seen->samples.count, self->chats, &sharing) ||
           fail(err, ERR_INPUT,
                "%s: `%.100s` would not be used, and seems to be the task's input, since %zu records share their "
                "prompt and have %zu different values in it; %s",
                seen->first_chat_place, seen->path, sharing.chats, sharing.different_values,
                json_get_text(seen->advice, "use_first"));
}

static bool add_chats(field_survey *self, const short_values *found, const char *file, error *err) {
    self->chats += found->chats;
    EACH (value, &found->of_chats) {
        surveyed_field *seen = field_of(self, found, value->path);
        if (!seen)
            continue;
        if (!seen->samples.count) {
            free(seen->first_chat_place);
            seen->first_chat_place = text_format("%s:%" PRId64, file, value->line);
        }
        PUSH(&seen->samples, value->sample);
        if (seen->samples.count < WINDOW_VALUES)
            continue;
        if (!judge_chats(self, seen, err))
            return false;
        seen->had_chat_window = true;
        seen->samples.count = 0;
    }
    return true;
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
    seen->has_long_value |= value->is_long;
}

bool field_survey_add(field_survey *self, const short_values *found, const char *file, error *err) {
    if (!add_chats(self, found, file, err))
        return false;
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
    EACH (seen, &self->fields)
        if ((!(*seen)->had_chat_window && !judge_chats(self, *seen, err)) ||
            (!(*seen)->had_window && !judge(*seen, err)))
            return false;
    return true;
}

void field_survey_free(field_survey *self) {
    EACH (seen, &self->fields) {
        free((*seen)->path);
        json_decref((*seen)->advice);
        free((*seen)->first_chat_place);
        free((*seen)->samples.items);
        free((*seen)->first_place);
        free(*seen);
    }
    free(self->fields.items);
    *self = (field_survey){0};
}
