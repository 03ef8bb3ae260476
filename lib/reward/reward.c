#include "reward/reward.h"

#include <math.h>
#include <oniguruma.h>

#include "base/text.h"
#include "reward/last_number.h"
#include "reward/program.h"
#include "text/slices.h"

#define REGEX_PREFIX "regex:"

/* Both texts are trimmed, and have no reasoning. */
typedef bool comparison(text_slice completion, text_slice answer);

typedef struct {
    const char *name;
    comparison *passes;
    bool needs_answer;
} built_in;

struct reward {
    reward_settings settings;
    const built_in *rule; /* or NULL */
    OnigRegex regex;      /* or NULL */
};

/* ---- Built in ---- */

/* Chinese, Japanese, Thai and others put no spaces between words, and Korean joins its particles to them. */
static bool is_in_spaced_word(int32_t code) {
    static const code_range unspaced[] = {{0xe00, 0x109f},  {0x1780, 0x17ff}, {0x2e80, 0xd7ff},
                                          {0xf900, 0xfaff}, {0xff66, 0xff9f}, {0x20000, 0x3ffff}};
    return (unicode_classes[code] & (UNICODE_LETTER | UNICODE_NUMBER | UNICODE_MARK)) &&
           !unicode_is_within(code, unspaced, COUNT(unspaced));
}

static bool is_digit_at(text_slice text, size_t at) {
    return at < text.size && text.text[at] >= '0' && text.text[at] <= '9';
}

/* Whether the byte is the point, the comma or the like within a number, or else its sign. */
static bool joins_number(text_slice text, size_t at) {
    if (!is_digit_at(text, at + 1))
        return false;
    const char mark = text.text[at];
    if (is_digit_at(text, at - 1))
        return mark && strchr(".,/:^", mark);
    return (mark == '-' || mark == '.') && (!at || strchr(" \n($=", text.text[at - 1]));
}

static bool is_boundary(text_slice text, size_t at) {
    return !at || at == text.size ||
           !((is_in_spaced_word(unicode_before(text.text, at)) && is_in_spaced_word(unicode_at(text.text, at))) ||
             joins_number(text, at - 1) || (is_digit_at(text, at - 1) && joins_number(text, at)));
}

static bool contains(text_slice completion, text_slice answer) {
    for (size_t at = 0; at < completion.size; at++)
        if (slice_has_at(completion, at, answer) && is_boundary(completion, at) &&
            is_boundary(completion, at + answer.size))
            return true;
    return false;
}

static bool ends_in_same_number(text_slice completion, text_slice answer) {
    char *given = last_number_of(completion), *wanted = only_number_of(answer);
    const bool is_same = given && text_equal(given, wanted);
    free(given), free(wanted);
    return is_same;
}

static bool is_json(text_slice completion, text_slice answer) {
    (void)answer;
    json_t *value = json_loadb(completion.text, completion.size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    const bool is_valid = value != NULL;
    json_decref(value);
    return is_valid;
}

static const built_in built_ins[] = {{"exact", slice_equal, true},
                                     {"contains", contains, true},
                                     {"last_number", ends_in_same_number, true},
                                     {"json", is_json, false}};

/* What a built-in score looks at: all that follows any reasoning. */
static text_slice conclusion_of(text_slice text) {
    const text_slice mark = SLICE("</think>");
    for (const char *found; text.size && (found = memmem(text.text, text.size, mark.text, mark.size));)
        text = slice_cut(text, (size_t)(found - text.text) + mark.size, text.size);
    return text.size ? slice_trimmed(text) : SLICE("");
}

static bool compile(reward *self, const char *pattern, error *err) {
    OnigEncoding encodings[] = {ONIG_ENCODING_UTF8};
    onig_initialize(encodings, 1);
    const size_t size = strlen(pattern);
    if (!size || text_valid_utf8(pattern, size) < size)
        return fail(err, ERR_INPUT, "the score " REGEX_PREFIX " needs a pattern after it, in UTF-8");
    OnigErrorInfo info;
    const int status = onig_new(&self->regex, (const OnigUChar *)pattern, (const OnigUChar *)pattern + size,
                                ONIG_OPTION_NONE, ONIG_ENCODING_UTF8, ONIG_SYNTAX_PERL_NG, &info);
    if (status == ONIG_NORMAL)
        return true;
    OnigUChar cause[ONIG_MAX_ERROR_MESSAGE_LEN];
    onig_error_code_to_str(cause, status, &info);
    return fail(err, ERR_INPUT, "the score's pattern is no regular expression: %s", (char *)cause);
}

static bool search(const reward *self, text_slice text, reward_value *out, error *err) {
    const OnigUChar *start = (const OnigUChar *)text.text, *end = start + text.size;
    const int status = onig_search(self->regex, start, end, start, end, NULL, ONIG_OPTION_NONE);
    out->total = status >= 0;
    return status >= ONIG_MISMATCH || fail(err, ERR_INPUT, "the score's pattern backtracks too much");
}

/* ---- A program ---- */

/* A number as bc or printf writes it, such as .5 or +1, which is no JSON. */
static bool read_decimal(const buffer *printed, double *out) {
    char *text = text_trimmed(printed->items, printed->count), *end;
    *out = strtod(text, &end);
    const bool ok = *text && !*end && !text[strspn(text, "0123456789+-.eE")] && isfinite(*out) &&
                    strlen(printed->items) == printed->count;
    free(text);
    return ok;
}

static bool read_value(const buffer *printed, reward_value *out, error *err) {
    if (read_decimal(printed, &out->total))
        return true;
    json_t *value = json_loadb(printed->items, printed->count,
                               JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_REJECT_DUPLICATES, NULL),
           *part;
    const char *name;
    bool ok = json_is_number(value) || json_object_size(value);
    out->total = json_number_value(value);
    json_object_foreach (value, name, part) {
        ok &= json_is_number(part);
        out->total += json_number_value(part);
    }
    ok &= isfinite(out->total) != 0;
    out->parts = ok && json_is_object(value) ? json_incref(value) : NULL;
    json_decref(value);
    if (ok)
        return true;
    char *shown = text_trimmed(printed->items, printed->count);
    error_set(err, ERR_INPUT, "the program must print a number or an object of named numbers, and printed %s%.300s%s",
              *shown ? "`" : "nothing", shown, *shown ? "`" : "");
    free(shown);
    return false;
}

static bool ask_program(const reward *self, const reward_sample *sample, reward_value *out, error *err) {
    json_t *message = json_build("{sO? ss%}", "record", sample->record, "completion",
                                 sample->completion.size ? sample->completion.text : "", sample->completion.size);
    buffer line = {0};
    json_append(&line, message, 0);
    buffer_append(&line, "\n", 1);
    json_decref(message);
    program_result result;
    const bool ok = program_run(&self->settings, &line, &result, err) && read_value(&result.output, out, err);
    free(line.items), free(result.output.items), free(result.errors.items);
    return ok;
}

/* ---- Both ---- */

static bool choose(reward *self, const char *score, error *err) {
    if (text_starts(score, REGEX_PREFIX))
        return compile(self, score + strlen(REGEX_PREFIX), err);
    for (size_t i = 0; i < COUNT(built_ins); i++)
        if (text_equal(score, built_ins[i].name))
            self->rule = &built_ins[i];
    return self->rule ||
           fail(err, ERR_INPUT, "there is no score %s; there are exact, contains, last_number, json and regex:PATTERN",
                score);
}

bool reward_open(const reward_settings *settings, reward **out, error *err) {
    CHECK(!settings->score != !settings->program && (settings->score || settings->timeout_seconds > 0));
    unicode_prepare();
    *out = NEW(reward);
    (*out)->settings = *settings;
    if (settings->program || choose(*out, settings->score, err))
        return true;
    free(*out);
    *out = NULL;
    return false;
}

void reward_free(reward *self) {
    if (self && self->regex)
        onig_free(self->regex);
    free(self);
}

static size_t count_answers(const json_t *answer) {
    return MAX(json_array_size(answer), (size_t)1);
}

static text_slice answer_at(const json_t *answer, size_t index) {
    const json_t *text = json_is_array(answer) ? json_array_get(answer, index) : answer;
    return conclusion_of((text_slice){json_string_value(text), json_string_length(text)});
}

bool reward_check_answer(const reward *self, const json_t *answer, error *err) {
    if (!self->rule || !self->rule->needs_answer)
        return true;
    text_slice shown = {0};
    for (size_t i = 0; i < count_answers(answer); i++) {
        const text_slice wanted = answer_at(answer, i);
        char *number = only_number_of(wanted);
        const bool is_usable = self->rule->passes == ends_in_same_number ? number != NULL : wanted.size > 0;
        free(number);
        if (is_usable)
            return true;
        shown = shown.size ? shown : wanted;
    }
    if (!shown.size)
        return fail(err, ERR_INPUT, "the record has no answer, which the score %s needs", self->rule->name);
    return fail(err, ERR_INPUT,
                "the record's answer has no number that stands alone or after ####, which the score %s needs; "
                "loader.response_field names another field, and `exact` compares texts. The answer is \"%.*s\"",
                self->rule->name, SHOWN(shown));
}

bool reward_score(const reward *self, const reward_sample *sample, reward_value *out, error *err) {
    *out = (reward_value){0};
    if (!reward_check_answer(self, sample->answer, err))
        return false;
    if (self->rule) {
        bool passes = false;
        for (size_t i = 0; i < count_answers(sample->answer); i++) {
            const text_slice wanted = answer_at(sample->answer, i);
            passes |= (wanted.size || !self->rule->needs_answer) &&
                      self->rule->passes(conclusion_of(sample->completion), wanted);
        }
        out->total = passes;
        return true;
    }
    if (self->regex ? search(self, conclusion_of(sample->completion), out, err) : ask_program(self, sample, out, err))
        return true;
    const error plain = *err;
    return fail(err, plain.kind, "%s; the completion was \"%.*s\"", plain.text, SHOWN(sample->completion));
}
