/* `tail` prints millions of these, so the usual figures are written without printf, which would take most of its time.
 */
#include "step_text.h"

#include <math.h>

#include "base/text.h"

enum { SHOWN_TASKS = 8, BAR_WIDTH = 10 };

static inline void add(buffer *out, const char *text) {
    buffer_append(out, text, strlen(text));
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

/* As %.*f, with up to 4 decimals. What the scaling may have moved across a tie is left to printf. */
static inline void add_fixed(buffer *out, const char *before, double value, int decimals) {
    static const double powers[] = {1, 10, 100, 1000, 10000};
    const double scaled = value * powers[decimals];
    const bool is_small = !signbit(value) && scaled < 1e9;
    const int64_t below = is_small ? (int64_t)scaled : 0;
    const double rest = scaled - (double)below;
    add(out, before);
    if (is_small && rest != 0.5)
        add_digits(out, (uint64_t)below + (rest > 0.5), decimals);
    else
        buffer_print(out, "%.*f", decimals, value);
}

static inline void add_figure(buffer *out, const char *before, figure value, const char *after) {
    add(out, before);
    add(out, value.text);
    add(out, after);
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
    step_text_add_scores(out, line);
    if (!isnan(line->loss_scale))
        buffer_print(out, "  loss scale %.10g", line->loss_scale);
    step_text_add_share(out, "mfu", line->mfu);
    step_text_add_share(out, "real", line->real_share);
    step_text_add_share(out, "targets", line->target_share);
    if (whole_number(line->device_bytes))
        add_figure(out, "  device ", figure_bytes(whole_number(line->device_bytes)), "");
    if (whole_number(line->host_bytes))
        add_figure(out, "  host ", figure_bytes(whole_number(line->host_bytes)), "");
    add_timing(out, line);
}

/* The most telling come first, since a live line is cut to the terminal's width. */
void step_text_add(buffer *out, const step_line *line, int64_t steps, double seconds_a_step, bool bar) {
    const int64_t step = whole_number(line->step), peers = whole_number(line->peers);
    const bool has_length = step <= steps && steps > 0;
    if (bar && has_length) {
        const int filled = (int)((double)MAX(step, 0) / (double)steps * BAR_WIDTH);
        buffer_print(out, "[%.*s%*s] ", filled, "##########", BAR_WIDTH - filled, "");
    }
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
    char rates[64];
    snprintf(rates, sizeof rates, "  lr %.2e  grad norm %.3g", line->lr, line->grad_norm);
    add(out, rates);
    add_whole(out, "  epoch ", whole_number(line->epoch));
    add_details(out, line);
}
