#include "axis.h"

#include <math.h>
#include <time.h>

/* The least of 1, 2 and 5 times a power of ten that is not below `value`. */
static double round_step(double value) {
    double power = pow(10, floor(log10(value)));
    return power * (value <= power ? 1 : value <= 2 * power ? 2 : value <= 5 * power ? 5 : 10);
}

static void add_even_ticks(axis *self, double step) {
    double first = ceil(self->low / step - 1e-9);
    while (self->tick_count < AXIS_TICKS && (first + self->tick_count) * step <= self->high + step * 1e-9) {
        self->ticks[self->tick_count] = (first + self->tick_count) * step + 0.0; /* never -0 */
        self->tick_count++;
    }
}

static axis logarithmic_axis(double low, double high) {
    axis self = {low / 1.1, high * 1.1, .logarithmic = true};
    int first = (int)floor(log10(self.low)), last = (int)ceil(log10(self.high)), stride = (last - first + 6) / 7;
    for (int exponent = first; exponent <= last; exponent += stride) {
        for (int factor = 1; factor <= (last - first <= 4 ? 3 : 1); factor += 2) {
            double tick = factor * pow(10, exponent);
            if (tick >= self.low && tick <= self.high && self.tick_count < AXIS_TICKS)
                self.ticks[self.tick_count++] = tick;
        }
    }
    return self;
}

axis axis_of_values(const bucket *range, axis_style style, unit of) {
    double low = style == AXIS_FROM_ZERO ? MIN(range->low, 0) : range->low, high = range->high;
    if (low > 1e-30 && high > 20 * low)
        return logarithmic_axis(low, high);
    double size = fmax(fabs(low), fabs(high)), extent = size > 1e-30 ? fmax(high - low, size * 0.02) : 1;
    axis self = {.low = low >= 0 ? fmax(low - extent * 0.04, 0) : low - extent * 0.04};
    self.high = fmax(high, low + extent) + extent * 0.04;
    double base = of == UNIT_BYTES && high >= 1 ? pow(1024, floor(log2(high) / 10)) : 1;
    add_even_ticks(&self, base * round_step((self.high - self.low) / base / 6));
    return self;
}

axis axis_of_steps(int64_t first, int64_t last) {
    axis self = {.low = (double)MIN(first, last)};
    self.high = fmax((double)last, self.low + 1);
    add_even_ticks(&self, round_step(fmax((self.high - self.low) / 5, 1)));
    return self;
}

double axis_place(const axis *self, double value) {
    double place = self->logarithmic ? log(value / self->low) / log(self->high / self->low)
                                     : (value - self->low) / (self->high - self->low);
    return fmin(fmax(place, 0), 1);
}

double axis_value(const axis *self, double place) {
    return self->logarithmic ? self->low * pow(self->high / self->low, place)
                             : self->low + place * (self->high - self->low);
}

static figure with_suffix(double value, int digits, const char *suffix) {
    figure out;
    snprintf(out.text, sizeof out.text, "%.*g%s", digits, value, suffix);
    return out;
}

/* 3e-4 for 0.0003, and 1e6 for 1e+06. */
static figure scientific(double value, int digits) {
    double exponent = floor(log10(fabs(value)) + 1e-4);
    figure out;
    snprintf(out.text, sizeof out.text, "%.*ge%d", digits, value / pow(10, exponent), (int)exponent);
    return out;
}

static figure duration(double seconds) {
    if (seconds >= 60)
        return figure_seconds(seconds);
    return seconds >= 0.9995 ? with_suffix(seconds, 3, " s") : with_suffix(round(seconds * 1e6) / 1000, 3, " ms");
}

figure figure_brief(double value, unit of) {
    static const char *const thousands[] = {"", "k", "M", "G", "T"}, *const bytes[] = {" B", " KiB", " MiB", " GiB",
                                                                                       " TiB"};
    double size = fabs(value);
    if (!isfinite(value) || value == 0)
        return value == 0 ? (figure){"0"} : (figure){"-"};
    if (size >= 1e15 || (of == UNIT_PLAIN && (size < 0.00999 || size >= 1e4)))
        return scientific(value, 3);
    if (of == UNIT_SECONDS)
        return duration(value);
    if (of == UNIT_PLAIN || of == UNIT_SHARE)
        return of == UNIT_SHARE ? with_suffix(100 * value, 3, "%") : with_suffix(value, 4, "");
    double base = of == UNIT_BYTES ? 1024 : 1000;
    size_t power = 0;
    for (; fabs(value) >= base && power + 1 < COUNT(bytes); power++)
        value /= base;
    return with_suffix(value, of == UNIT_BYTES ? 4 : 7, (of == UNIT_BYTES ? bytes : thousands)[power]);
}

figure figure_in(double value, unit of) {
    double size = fabs(value);
    if (!(size < 1e15) || of == UNIT_SECONDS || (of == UNIT_PLAIN && (size < 1e-2 || size >= 1e4)))
        return of == UNIT_PLAIN && size > 0 && size < 1e-2 ? scientific(value, 3) : figure_brief(value, of);
    if (of == UNIT_COUNT || of == UNIT_BYTES)
        return of == UNIT_COUNT ? figure_count(llround(value)) : figure_bytes(llround(value));
    figure out;
    snprintf(out.text, sizeof out.text, of == UNIT_SHARE ? "%.1f%%" : "%.4f", of == UNIT_SHARE ? 100 * value : value);
    return out;
}

figure figure_moment(double seconds, const char *format) {
    figure out = {"-"};
    struct tm parts;
    if (seconds >= 0 && seconds < 1e11 && localtime_r(&(time_t){(time_t)seconds}, &parts))
        strftime(out.text, sizeof out.text, format, &parts);
    return out;
}
