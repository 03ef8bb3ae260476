/* A line of metrics.jsonl. Where Jansson finds a `step` record, the quick reader must find it too, and its figures. */
#include "stages/logger/history/step_line.h"

#include <math.h>

#include "tests/fuzz/fuzz.h"

static size_t count_brackets(const char *text, size_t size) {
    size_t count = 0;
    for (size_t i = 0; i < size; i++)
        count += text[i] == '[' || text[i] == '{';
    return count;
}

static bool is_same(double a, double b) {
    return isnan(a) ? isnan(b) : a == b;
}

void fuzz_step_line(const char *data, size_t size) {
    enum { SURELY_SHALLOW = 32 };
    const char *newline = size ? memchr(data, '\n', size) : NULL;
    size = newline ? (size_t)(newline - data) : size;
    char *line = NEW_ARRAY(char, size + 1); /* so that a read past the newline is seen */
    if (size)
        memcpy(line, data, size);
    line[size] = '\n';
    step_line figures = {0};
    const bool is_step = step_line_read(&figures, line, size + 1);
    json_t *record = memchr(line, '\0', size) ? NULL : json_loadb(line, size, JSON_REJECT_DUPLICATES, NULL);
    if (record && count_brackets(line, size) <= SURELY_SHALLOW) {
        CHECK(is_step == text_equal(json_get_text(record, "event"), "step"));
#define SAME(name) CHECK(!is_step || is_same(figures.name, json_get_figure(record, #name)));
        STEP_FIGURES(SAME)
    }
    json_decref(record);
    step_line_free(&figures);
    free(line);
}
