/* Arithmetic and comparisons, by Python's rules. Integers have 64 bits, and one that would need more is refused. */
#include <math.h>
#include <string.h>

#include "base/text.h"
#include "text/jinja/value.h"

static jinja_value mismatch(jinja_run *run, text_slice sign, jinja_value left, jinja_value right) {
    if (left.kind == VALUE_UNDEFINED || right.kind == VALUE_UNDEFINED)
        return jinja_misuse(run, left.kind == VALUE_UNDEFINED ? left : right, "used with an operator");
    return jinja_refuse(run, "`%.*s` cannot take %s and %s", SHOWN(sign), jinja_kind_name(left),
                        jinja_kind_name(right));
}

static jinja_value calculate_reals(jinja_run *run, text_slice sign, double left, double right) {
    if (slice_is(sign, "+") || slice_is(sign, "-"))
        return jinja_real(slice_is(sign, "+") ? left + right : left - right);
    if (slice_is(sign, "*"))
        return jinja_real(left * right);
    if (slice_is(sign, "**")) {
        double power = pow(left, right);
        return isfinite(power) ? jinja_real(power) : jinja_refuse(run, "`**` gives no finite real number");
    }
    if (right == 0)
        return jinja_refuse(run, "division by zero");
    if (slice_is(sign, "/"))
        return jinja_real(left / right);
    double rest = fmod(left, right);
    if (rest != 0 && (rest < 0) != (right < 0))
        rest += right;
    return jinja_real(slice_is(sign, "%") ? copysign(rest, right)
                                          : copysign(round((left - rest) / right), left / right));
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

/* The quotient is rounded down, so the rest has the sign of the divisor. */
static bool division_overflows(bool wants_rest, int64_t left, int64_t right, int64_t *result) {
    if (right == -1)
        return __builtin_mul_overflow(left, wants_rest ? 0 : -1, result);
    bool was_rounded_up = left % right != 0 && (left < 0) != (right < 0);
    *result = wants_rest ? left % right + (was_rounded_up ? right : 0) : left / right - was_rounded_up;
    return false;
}

static jinja_value calculate_integers(jinja_run *run, text_slice sign, int64_t left, int64_t right) {
    int64_t result;
    bool overflows;
    if (slice_is(sign, "+"))
        overflows = __builtin_add_overflow(left, right, &result);
    else if (slice_is(sign, "-"))
        overflows = __builtin_sub_overflow(left, right, &result);
    else if (slice_is(sign, "*"))
        overflows = __builtin_mul_overflow(left, right, &result);
    else if (slice_is(sign, "**") && right >= 0)
        overflows = power_overflows(left, right, &result);
    else if ((slice_is(sign, "%") || slice_is(sign, "//")) && right != 0)
        overflows = division_overflows(slice_is(sign, "%"), left, right, &result);
    else
        return calculate_reals(run, sign, (double)left, (double)right);
    return overflows ? jinja_refuse(run, "an integer beyond 64 bits is not supported") : jinja_integer(result);
}

static jinja_value join_texts(jinja_run *run, text_slice left, text_slice right) {
    if (left.size + right.size > JINJA_TEXT_BYTES)
        return jinja_refuse(run, "the text grows beyond %s", figure_bytes(JINJA_TEXT_BYTES).text);
    char *text = jinja_allocate(run, left.size + right.size);
    memcpy(text, left.text, left.size);
    memcpy(text + left.size, right.text, right.size);
    return jinja_string((text_slice){text, left.size + right.size});
}

static jinja_value add_strings(jinja_run *run, jinja_value left, jinja_value right) {
    if (!left.safe && !right.safe)
        return join_texts(run, left.text, right.text);
    jinja_value sum = join_texts(run, jinja_escape(run, left).text, jinja_escape(run, right).text);
    sum.safe = sum.kind == VALUE_STRING;
    return sum;
}

static void extend(jinja_run *run, jinja_list *list, const jinja_list *more) {
    for (size_t i = 0; i < more->count && !run->failed; i++)
        jinja_push(run, list, more->items[i]);
}

static bool is_list_or_tuple(jinja_value value) {
    return value.kind == VALUE_LIST || value.kind == VALUE_TUPLE;
}

static jinja_value repeat(jinja_run *run, jinja_value part, int64_t times) {
    if (is_list_or_tuple(part)) {
        jinja_value list = jinja_collection(run, part.kind);
        for (int64_t i = 0; i < times && jinja_spend(run, 1); i++)
            extend(run, list.list, part.list);
        return list;
    }
    buffer text = {0};
    for (int64_t i = 0; i < times && !run->failed; i++)
        jinja_write(run, &text, part.text);
    part.text = jinja_finish(run, &text).text;
    return part;
}

jinja_value jinja_calculate(jinja_run *run, text_slice sign, jinja_value left, jinja_value right) {
    if (slice_is(sign, "+") && left.kind == VALUE_STRING && right.kind == VALUE_STRING)
        return add_strings(run, left, right);
    if (slice_is(sign, "~"))
        return join_texts(run, jinja_text(run, left), jinja_text(run, right));
    if (jinja_is_whole(left) && jinja_is_whole(right))
        return calculate_integers(run, sign, left.integer, right.integer);
    if (jinja_is_number(left) && jinja_is_number(right))
        return calculate_reals(run, sign, jinja_as_real(left), jinja_as_real(right));
    if (slice_is(sign, "+") && is_list_or_tuple(left) && left.kind == right.kind) {
        jinja_value sum = repeat(run, left, 1);
        extend(run, sum.list, right.list);
        return sum;
    }
    jinja_value part = jinja_is_whole(left) ? right : left, times = jinja_is_whole(left) ? left : right;
    if (slice_is(sign, "*") && jinja_is_whole(times) && (part.kind == VALUE_STRING || is_list_or_tuple(part)))
        return repeat(run, part, times.integer);
    if (slice_is(sign, "%") && left.kind == VALUE_STRING)
        return jinja_refuse(run, "formatting a string with `%%` is not supported");
    return mismatch(run, sign, left, right);
}

static bool contains(jinja_run *run, jinja_value whole, jinja_value part) {
    if (whole.kind == VALUE_MAP)
        return jinja_find(run, whole.list, part);
    if (whole.kind == VALUE_STRING) {
        text_slice sought = jinja_need_string(run, part);
        return memmem(whole.text.text, whole.text.size, sought.text, sought.size);
    }
    if (whole.kind == VALUE_NONE || jinja_is_number(whole))
        jinja_misuse(run, whole, "searched with `in`");
    jinja_list items = jinja_items(run, whole);
    for (size_t i = 0; i < items.count && jinja_spend(run, 1); i++) {
        if (!jinja_equal(run, items.items[i], part))
            continue;
        if (whole.kind == VALUE_ITERATOR)
            *whole.list = (jinja_list){.items = items.items + i + 1, .count = items.count - i - 1};
        return true;
    }
    return false;
}

bool jinja_compare(jinja_run *run, text_slice sign, jinja_value left, jinja_value right) {
    if (slice_is(sign, "==") || slice_is(sign, "!="))
        return jinja_equal(run, left, right) == slice_is(sign, "==");
    if (slice_is(sign, "in") || slice_is(sign, "not"))
        return contains(run, right, left) == slice_is(sign, "in");
    double order = jinja_order(run, left, right);
    return (sign.size == 2 && order == 0) || (sign.text[0] == '<' ? order < 0 : order > 0);
}
