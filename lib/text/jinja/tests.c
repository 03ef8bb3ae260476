/* What may follow `is`. */
#include "text/jinja/evaluate.h"

#define TEST_THAT(name, condition)       \
    BUILTIN(name) {                      \
        return jinja_boolean(condition); \
    }

static bool leaves(jinja_run *run, jinja_value number, jinja_value divisor, int64_t rest) {
    return jinja_equal(run, jinja_calculate(run, SLICE("%"), number, divisor), jinja_integer(rest));
}

/* An undefined value has a length and can be looped over, as if it were empty. */
static bool has_length_and_items(jinja_value value) {
    return value.kind == VALUE_UNDEFINED || value.kind == VALUE_STRING || value.kind == VALUE_MAP ||
           jinja_has_indexes(value);
}

TEST_THAT(is_defined, subject.kind != VALUE_UNDEFINED)
TEST_THAT(is_undefined, subject.kind == VALUE_UNDEFINED)
TEST_THAT(is_none, subject.kind == VALUE_NONE)
TEST_THAT(is_boolean, subject.kind == VALUE_BOOLEAN)
TEST_THAT(is_true, subject.kind == VALUE_BOOLEAN && subject.integer)
TEST_THAT(is_false, subject.kind == VALUE_BOOLEAN && !subject.integer)
TEST_THAT(is_integer, subject.kind == VALUE_INTEGER)
TEST_THAT(is_float, subject.kind == VALUE_REAL)
TEST_THAT(is_number, jinja_is_number(subject))
TEST_THAT(is_string, subject.kind == VALUE_STRING)
TEST_THAT(is_mapping, subject.kind == VALUE_MAP)
TEST_THAT(is_sequence, has_length_and_items(subject))
TEST_THAT(is_iterable, has_length_and_items(subject) || subject.kind == VALUE_VIEW || subject.kind == VALUE_ITERATOR ||
                           subject.kind == VALUE_LOOP)
TEST_THAT(is_callable, subject.kind == VALUE_UNDEFINED || subject.kind >= VALUE_LOOP)
TEST_THAT(is_odd, leaves(run, subject, jinja_integer(2), 1))
TEST_THAT(is_even, leaves(run, subject, jinja_integer(2), 0))
TEST_THAT(is_divisible, leaves(run, subject, given[0], 0))
TEST_THAT(is_equal, jinja_compare(run, SLICE("=="), subject, given[0]))
TEST_THAT(is_unequal, jinja_compare(run, SLICE("!="), subject, given[0]))
TEST_THAT(is_less, jinja_compare(run, SLICE("<"), subject, given[0]))
TEST_THAT(is_at_most, jinja_compare(run, SLICE("<="), subject, given[0]))
TEST_THAT(is_greater, jinja_compare(run, SLICE(">"), subject, given[0]))
TEST_THAT(is_at_least, jinja_compare(run, SLICE(">="), subject, given[0]))
TEST_THAT(is_in, jinja_compare(run, SLICE("in"), subject, given[0]))

/* The identity of any other value is an accident of Python. */
BUILTIN(is_same) {
    if (given[0].kind != VALUE_NONE && given[0].kind != VALUE_BOOLEAN)
        return jinja_refuse(run, "the test `sameas` is supported only with none, true and false");
    return jinja_boolean(subject.kind == given[0].kind && jinja_equal(run, subject, given[0]));
}

#define WITH_OTHER(test) .apply = test, .parameters = {"other"}, .required = 1

const jinja_builtin jinja_tests[] = {
    {"defined", .apply = is_defined},
    {"undefined", .apply = is_undefined},
    {"none", .apply = is_none},
    {"string", .apply = is_string},
    {"boolean", .apply = is_boolean},
    {"true", .apply = is_true},
    {"false", .apply = is_false},
    {"integer", .apply = is_integer},
    {"float", .apply = is_float},
    {"number", .apply = is_number},
    {"mapping", .apply = is_mapping},
    {"sequence", .apply = is_sequence},
    {"iterable", .apply = is_iterable},
    {"callable", .apply = is_callable},
    {"odd", .apply = is_odd},
    {"even", .apply = is_even},
    {"divisibleby", WITH_OTHER(is_divisible)},
    {"sameas", WITH_OTHER(is_same)},
    {"in", WITH_OTHER(is_in)},
    {"equalto", WITH_OTHER(is_equal)},
    {"eq", WITH_OTHER(is_equal)},
    {"==", WITH_OTHER(is_equal)},
    {"ne", WITH_OTHER(is_unequal)},
    {"!=", WITH_OTHER(is_unequal)},
    {"lessthan", WITH_OTHER(is_less)},
    {"lt", WITH_OTHER(is_less)},
    {"<", WITH_OTHER(is_less)},
    {"le", WITH_OTHER(is_at_most)},
    {"<=", WITH_OTHER(is_at_most)},
    {"greaterthan", WITH_OTHER(is_greater)},
    {"gt", WITH_OTHER(is_greater)},
    {">", WITH_OTHER(is_greater)},
    {"ge", WITH_OTHER(is_at_least)},
    {">=", WITH_OTHER(is_at_least)},
    {0},
};
