#include "wire/problem.h"

#include "base/text.h"

static const char *const names[] = {NULL, "single_label", "multi_label", "regression"};
static const char *const types[] = {NULL, "single_label_classification", "multi_label_classification", "regression"};
static const char *const text_names[] = {NULL, "single", "pair", "mixed"};

const char *head_problem_name(head_problem problem) {
    return names[problem];
}

const char *head_problem_type(head_problem problem) {
    return types[problem];
}

static head_problem find(const char *const *spellings, const char *text) {
    for (head_problem each = HEAD_SINGLE_LABEL; each <= HEAD_REGRESSION; each++)
        if (text_equal(text, spellings[each]))
            return each;
    return HEAD_UNSETTLED;
}

head_problem head_problem_of_name(const char *name) {
    return find(names, name);
}

head_problem head_problem_of_type(const char *type) {
    return find(types, type);
}

const char *head_texts_name(head_texts texts) {
    return text_names[texts];
}

head_texts head_texts_of_name(const char *name) {
    for (head_texts each = TEXTS_SINGLE; each <= TEXTS_MIXED; each++)
        if (text_equal(name, text_names[each]))
            return each;
    return TEXTS_UNKNOWN;
}
