#include "text/tokenizer/parts/splitter.h"

#include <oniguruma.h>
#include <pthread.h>

static void start_oniguruma(void) {
    OnigEncoding encodings[] = {ONIG_ENCODING_UTF8};
    CHECK(onig_initialize(encodings, 1) == ONIG_NORMAL);
}

static bool compile(splitter *self, text_slice sought, bool literal, error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_oniguruma);
    const OnigUChar *text = (const OnigUChar *)sought.text;
    OnigErrorInfo details;
    int status = onig_new(&self->regex, text, text + sought.size, ONIG_OPTION_NONE, ONIG_ENCODING_UTF8,
                          literal ? ONIG_SYNTAX_ASIS : ONIG_SYNTAX_DEFAULT, &details);
    if (status == ONIG_NORMAL)
        return true;
    OnigUChar message[ONIG_MAX_ERROR_MESSAGE_LEN];
    onig_error_code_to_str(message, status, &details);
    return fail(err, ERR_INPUT, "the pattern is invalid: %s", message);
}

bool splitter_seek(splitter *self, text_slice sought, bool literal, error *err) {
    if (literal)
        return (self->character = unicode_only(sought)) >= 0 || compile(self, sought, true, err);
    self->pattern = pattern_find(sought);
    /* Files converted from tiktoken say "remove the gaps" where others say "isolate the matches". */
    if (self->pattern && self->pattern->covers && self->invert && self->behavior == SPLIT_REMOVED) {
        self->behavior = SPLIT_ISOLATED;
        self->invert = false;
    }
    return self->pattern || compile(self, sought, false, err);
}

void splitter_free(splitter *self) {
    if (self->regex)
        onig_free(self->regex);
}

static bool seeks_character(const splitter *self, int32_t code) {
    return self->classes ? unicode_classes[code] & self->classes : code == self->character;
}

/* Whether two neighbouring stretches, each a match or a gap, belong to one piece. */
static bool glues(split_behavior behavior, bool left_matches, bool right_matches) {
    return (behavior == SPLIT_CONTIGUOUS && left_matches == right_matches) ||
           (behavior == SPLIT_WITH_PREVIOUS && !left_matches && right_matches) ||
           (behavior == SPLIT_WITH_NEXT && left_matches && !right_matches);
}

typedef struct {
    const splitter *rule;
    text_slice text;
    piece_taker *take;
    void *context;
    size_t start, end; /* the piece that may still grow */
    bool ends_in_match;
} split_run;

static void finish_piece(split_run *run) {
    if (run->start < run->end && !(run->rule->behavior == SPLIT_REMOVED && run->ends_in_match))
        run->take(run->context, slice_cut(run->text, run->start, run->end));
    run->start = run->end;
}

static void add_stretch(split_run *run, size_t end, bool found) {
    bool matches = found != run->rule->invert;
    if (!glues(run->rule->behavior, run->ends_in_match, matches))
        finish_piece(run);
    run->end = end;
    run->ends_in_match = matches;
}

static void add_match(split_run *run, size_t start, size_t end) {
    if (run->end < start)
        add_stretch(run, start, false);
    add_stretch(run, end, true);
}

static void find_pattern(split_run *run) {
    for (size_t at = 0, end; at < run->text.size; at = end) {
        end = run->rule->pattern->match(run->text, at);
        if (end > at)
            add_match(run, at, end);
        else
            unicode_next(run->text.text, &end);
    }
}

static void find_characters(split_run *run) {
    for (size_t at = 0, end = 0; at < run->text.size; at = end)
        if (seeks_character(run->rule, unicode_next(run->text.text, &end)))
            add_match(run, at, end);
}

/* An empty match counts, except directly after another match. */
static bool find_regex(split_run *run) {
    if (run->text.size > INT32_MAX) /* Oniguruma's offsets are ints */
        return false;
    const OnigUChar *text = (const OnigUChar *)run->text.text, *text_end = text + run->text.size;
    OnigRegion found;
    onig_region_init(&found);
    bool matched = false;
    int status;
    for (size_t from = 0; (status = onig_search(run->rule->regex, text, text_end, text + from, text_end, &found,
                                                ONIG_OPTION_NONE)) >= 0;) {
        size_t start = (size_t)found.beg[0], end = (size_t)found.end[0];
        if (!matched || end > run->end) {
            add_match(run, start, end);
            matched = true;
            from = end;
        } else if (from < run->text.size) {
            unicode_next(run->text.text, &from);
        } else {
            break;
        }
    }
    onig_region_free(&found, 0);
    if (status == ONIGERR_MEMORY) /* which is no fault of the text */
        die("out of memory while splitting a text of %zu bytes", run->text.size);
    return status >= 0 || status == ONIG_MISMATCH;
}

bool splitter_run(const splitter *self, text_slice text, piece_taker *take, void *context) {
    split_run run = {.rule = self, .text = text, .take = take, .context = context};
    if (self->pattern)
        find_pattern(&run);
    else if (!self->regex)
        find_characters(&run);
    else if (!find_regex(&run))
        return false;
    if (run.end < text.size)
        add_stretch(&run, text.size, false);
    finish_piece(&run);
    return true;
}

seam_verdict splitter_judge(const splitter *self, const seam *place) {
    if (self->regex || self->invert)
        return SEAM_UNSAFE;
    if (self->pattern)
        return self->behavior == SPLIT_ISOLATED && self->pattern->separates(place) ? SEAM_SEPARATE : SEAM_UNSAFE;
    bool before = seeks_character(self, place->before), after = seeks_character(self, place->after);
    if (!before && !after)
        return SEAM_JOINED;
    return glues(self->behavior, before, after) ? SEAM_UNSAFE : SEAM_SEPARATE;
}
