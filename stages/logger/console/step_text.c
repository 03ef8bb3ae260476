/* `tail` prints millions of these, so the usual figures are written without printf, which would take most of its time.
 */
#include "step_text.h"

#include <math.h>

#include "base/text.h"

enum { SHOWN_TASKS = 8 };

/* Unlike buffer_append, this compiles to a few moves for a literal. */
static inline void add(buffer *out, const char *text) {
    const size_t size = strlen(text);
    RESERVE(out, size + 1);
    memcpy(out->items + out->count, text, size + 1);
    out->count += size;
}

/* `digits` / 10^decimals. */
static void add_digits(buffer *out, uint64_t digits, int decimals) {
    char text[32], *end = text + sizeof text, *at = end;
    for (int place = 0; digits || place <= decimals; place++, digits /= 10) {
        if (place && place == decimals)
            *--at = '.';
        *--at = (char)('0' + digits % 10);
    }
    buffer_append(out, at, (size_t)(end - at));
}

static inline void add_whole(buffer *out, const char *before, int64_t value) {
    add(out, before);
    if (value < 0)
        add(out, "-");
    add_digits(out, (uint64_t)llabs(value), 0);
}

/* Rounds a value that has been multiplied by an exact power of ten. False if the product is a tie, because the
 * multiplication's own rounding may have made it one. */
static inline bool round_surely(double scaled, uint64_t *digits) {
    if (signbit(scaled) || !(scaled < 1e15))
        return false;
    const int64_t below = (int64_t)scaled;
    const double rest = scaled - (double)below;
    *digits = (uint64_t)below + (rest > 0.5);
    return rest != 0.5;
}

/* As %.*f, with up to 4 decimals. */
static inline void add_fixed(buffer *out, const char *before, double value, int decimals) {
    static const double powers[] = {1, 10, 100, 1000, 10000};
    uint64_t digits;
    add(out, before);
    if (round_surely(value * powers[decimals], &digits))
        add_digits(out, digits, decimals);
    else
        buffer_print(out, "%.*f", decimals, value);
}

/* The first three digits of a usual value, rounded, and the exponent of the first. False leaves it to printf. */
static bool three_digits(double value, uint64_t *digits, int *exponent) {
    if (!(value >= 1e-12 && value < 999))
        return false;
    double scale = 1; /* stays exact */
    for (*exponent = 2; value * scale < 100; --*exponent)
        scale *= 10;
    return round_surely(value * scale, digits) && *digits < 1000;
}

/* As %.2e. */
static void add_scientific(buffer *out, const char *before, double value) {
    uint64_t digits;
    int exponent;
    add(out, before);
    if (!three_digits(value, &digits, &exponent)) {
        buffer_print(out, "%.2e", value);
        return;
    }
    add_digits(out, digits, 2);
    add(out, exponent < 0 ? "e-" : "e+");
    add_whole(out, abs(exponent) < 10 ? "0" : "", abs(exponent));
}

/* As %.3g. */
static void add_brief(buffer *out, const char *before, double value) {
    uint64_t digits;
    int exponent;
    add(out, before);
    if (!three_digits(value, &digits, &exponent) || exponent < -4) {
        buffer_print(out, "%.3g", value);
        return;
    }
    int decimals = 2 - exponent;
    for (; decimals > 0 && digits % 10 == 0; decimals--)
        digits /= 10;
    add_digits(out, digits, decimals);
}

static inline void add_figure(buffer *out, const char *before, figure value, const char *after) {
    add(out, before);
    add(out, value.text);
    add(out, after);
}

typedef struct {
    int64_t bytes;
    figure text;
} worded_bytes;

/* Adds nothing for 0. The figure seldom changes between steps, so its text is cached in `last`. */
static void add_memory(buffer *out, const char *before, double value, worded_bytes *last) {
    const int64_t bytes = whole_number(value);
    if (bytes != last->bytes)
        *last = (worded_bytes){bytes, figure_bytes(bytes)};
    if (bytes)
        add_figure(out, before, last->text, "");
}

void add_shortened(buffer *out, const char *name, size_t size, size_t most_bytes) {
    char *safe = text_printable(name, size, false);
    const char *shown = safe;
    if (strlen(safe) > most_bytes) {
        add(out, "...");
        shown += strlen(safe) - (most_bytes - strlen("..."));
        while (*shown && !text_valid_utf8(shown, strlen(shown)))
            shown++;
    }
    add(out, shown);
    free(safe);
}

void step_text_add_share(buffer *out, const char *label, double share) {
    if (isnan(share))
        return;
    add(out, "  ");
    add(out, label);
    add_fixed(out, " ", 100 * share, 1);
    add(out, "%");
}

void step_text_add_scores(buffer *out, const step_line *line) {
    step_text_add_share(out, "accuracy", line->accuracy);
    step_text_add_share(out, "top-5", line->top5_accuracy);
    size_t count = 0;
    EACH (task, &line->task_loss) {
        if (isnan(task->value) || count++ >= SHOWN_TASKS)
            continue;
        add(out, "  ");
        add_shortened(out, task->name, task->name_bytes, SHOWN_NAME_BYTES);
        add_fixed(out, " loss ", task->value, 4);
    }
    if (count > SHOWN_TASKS)
        buffer_print(out, "  and %zu more tasks", count - SHOWN_TASKS);
}

void step_text_add_throughput(buffer *out, const step_line *line) {
    const double images = line->images_per_second;
    if (isnan(images)) {
        add_figure(out, "  ", figure_count(whole_number(line->tokens_per_second)), " tokens/s");
    } else if (images < 100) {
        add_fixed(out, "  ", images, 1);
        add(out, " images/s");
    } else {
        add_figure(out, "  ", figure_count(whole_number(images)), " images/s");
    }
}

static void add_timing(buffer *out, const step_line *line) {
    const double seconds = line->step_seconds;
    if (!(seconds > 0))
        return;
    add_fixed(out, "  ", seconds < 1 ? 1000 * seconds : seconds, seconds < 1 ? 1 : 2);
    add(out, seconds < 1 ? " ms" : " s");
    if (isnan(line->forward_seconds))
        return;
    double waited = 0;
    EACH (wait, &line->wait_seconds)
        waited += isnan(wait->value) ? 0 : wait->value;
    add_fixed(out, " (forward ", 100 * line->forward_seconds / seconds, 0);
    add_fixed(out, "%, backward ", 100 * line->backward_seconds / seconds, 0);
    add_fixed(out, "%, optimizer ", 100 * line->optimizer_seconds / seconds, 0);
    add_fixed(out, "%, waiting ", 100 * waited / seconds, 0);
    add(out, "%)");
}

static void add_details(buffer *out, const step_line *line) {
    static worded_bytes device, host;
    step_text_add_scores(out, line);
    if (!isnan(line->loss_scale))
        buffer_print(out, "  loss scale %.10g", line->loss_scale);
    step_text_add_share(out, "mfu", line->mfu);
    step_text_add_share(out, "real", line->real_share);
    step_text_add_share(out, "targets", line->target_share);
    add_memory(out, "  device ", line->device_bytes, &device);
    add_memory(out, "  host ", line->host_bytes, &host);
    add_timing(out, line);
}

void step_text_add(buffer *out, const step_line *line, int64_t steps, double seconds_a_step) {
    const int64_t step = whole_number(line->step), peers = whole_number(line->peers);
    const bool has_length = step <= steps && steps > 0;
    add_whole(out, "step ", step);
    if (has_length)
        add_whole(out, "/", steps);
    add_fixed(out, "  loss ", line->loss, 4);
    step_text_add_throughput(out, line);
    if (peers) {
        add_whole(out, "  ", peers);
        add(out, peers == 1 ? " peer" : " peers");
    }
    if (has_length)
        add_figure(out, "  ", figure_seconds((double)(steps - step) * seconds_a_step), " left");
    add_scientific(out, "  lr ", line->lr);
    add_brief(out, "  grad norm ", line->grad_norm);
    add_whole(out, "  epoch ", whole_number(line->epoch));
    add_details(out, line);
}
