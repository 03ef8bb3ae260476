#include "tensor_text.h"

#include "base/text.h"
#include "step_text.h"

enum { SHOWN_TENSORS = 12, SHAPE_WIDTH = 12, FIGURE_WIDTH = 9, LEAST_NAME_WIDTH = 12 };

static const char *const figures[] = {"max", "min", "std", "mean", "grad_std", "grad_mean"};

typedef struct {
    int name_width;
    bool has_shape;
    size_t first_figure, most_name_bytes;
} table_form;

static const char *name_of(const json_t *tensor) {
    const char *name = json_get_text(tensor, "name");
    return name ? name : "?";
}

static int width_after_name(table_form form) {
    return form.has_shape * (SHAPE_WIDTH + 1) + (int)(COUNT(figures) - form.first_figure) * (FIGURE_WIDTH + 1);
}

/* The shape gives way first, then the extremes, and then the start of the names. */
static table_form choose_form(const json_t *tensors, int columns) {
    table_form form = {(int)strlen("tensor"), .has_shape = true, .most_name_bytes = SHOWN_NAME_BYTES};
    for (size_t i = 0; i < json_array_size(tensors); i++)
        form.name_width = MAX(form.name_width, (int)strnlen(name_of(json_array_get(tensors, i)), SHOWN_NAME_BYTES));
    if (!columns)
        return form;
    const int room = columns - 2;
    form.has_shape = form.name_width + width_after_name(form) <= room;
    form.first_figure = form.name_width + width_after_name(form) <= room ? 0 : 2;
    form.name_width = MIN(form.name_width, MAX(room - width_after_name(form), LEAST_NAME_WIDTH));
    form.most_name_bytes = (size_t)form.name_width;
    return form;
}

static figure shape_of(const json_t *tensor) {
    figure shape = {"-"};
    size_t index, used = 0;
    const json_t *length;
    json_array_foreach (json_object_get(tensor, "shape"), index, length)
        if (used < sizeof shape.text)
            used += (size_t)snprintf(shape.text + used, sizeof shape.text - used, "%s%lld", index ? "x" : "",
                                     (long long)json_integer_value(length));
    return shape;
}

static void add_row(buffer *out, const json_t *tensor, table_form form) {
    buffer name = {0};
    add_shortened(&name, name_of(tensor), strlen(name_of(tensor)), form.most_name_bytes);
    buffer_print(out, "\n  %-*s", form.name_width, name.items);
    if (form.has_shape)
        buffer_print(out, " %*s", SHAPE_WIDTH, shape_of(tensor).text);
    for (size_t i = form.first_figure; i < COUNT(figures); i++) {
        if (json_object_get(tensor, figures[i]))
            buffer_print(out, " %*.3g", FIGURE_WIDTH, json_get_figure(tensor, figures[i]));
        else
            buffer_print(out, " %*s", FIGURE_WIDTH, "-");
    }
    free(name.items);
}

/* Of a long list, the two ends: the embedding and first layer, and the last layer and head. */
void tensor_text_add(buffer *out, const json_t *tensors, int columns) {
    const table_form form = choose_form(tensors, columns);
    const size_t count = json_array_size(tensors), hidden = count > SHOWN_TENSORS ? count - SHOWN_TENSORS : 0;
    buffer_print(out, "\n  %-*s", form.name_width, "tensor");
    if (form.has_shape)
        buffer_print(out, " %*s", SHAPE_WIDTH, "shape");
    for (size_t i = form.first_figure; i < COUNT(figures); i++)
        buffer_print(out, " %*s", FIGURE_WIDTH, figures[i]);
    for (size_t i = 0; i < count; i++) {
        if (i < SHOWN_TENSORS / 2 || i >= SHOWN_TENSORS / 2 + hidden)
            add_row(out, json_array_get(tensors, i), form);
        else if (i == SHOWN_TENSORS / 2)
            buffer_print(out, "\n  ... %zu more in metrics.jsonl", hidden);
    }
}
