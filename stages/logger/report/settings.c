#include "settings.h"

#include "base/file.h"
#include "html.h"

static const struct {
    const char *section, *key;
    const char *idle; /* a value that says nothing */
} shown[] = {{"run", "task", "causal_lm"},
             {"run", "from", NULL},
             {"trainer", "tune", NULL},
             {"trainer", "lora_r", NULL},
             {"trainer", "lora_alpha", NULL},
             {"trainer", "dora", "false"},
             {"trainer", "prompt_len", NULL},
             {"trainer", "quantize", "none"},
             {"trainer", "optimizer", NULL},
             {"trainer", "lr", NULL},
             {"trainer", "schedule", NULL},
             {"trainer", "warmup", "0"},
             {"trainer", "weight_decay", "0"},
             {"trainer", "label_smoothing", "0"},
             {"loader", "batch", NULL},
             {"loader", "seq_len", NULL},
             {"loader", "image_size", NULL},
             {"run", "epochs", NULL},
             {"run", "steps", NULL},
             {"trainer", "patience", NULL},
             {"loader", "split", NULL},
             {"loader", "valid", NULL},
             {"run", "seed", NULL}};

static bool is_listed(const text_list *keys, const char *section, const char *key) {
    for (size_t i = 0; keys && i < keys->count; i++)
        if (text_equal(keys->items[i], path_format("%s.%s", section, key).text))
            return true;
    return false;
}

void report_settings(buffer *out, const char *title, const run_manifest *plan, const text_list *differing) {
    buffer items = {0};
    for (size_t i = 0; i < COUNT(shown); i++) {
        const char *value = run_manifest_value(plan, shown[i].section, shown[i].key);
        if (!value || text_equal(value, shown[i].idle) || is_listed(differing, shown[i].section, shown[i].key))
            continue;
        buffer_print(&items, "<div><dt title='%s.%s'>%s</dt><dd>", shown[i].section, shown[i].key, shown[i].key);
        html_text_cut(&items, value, 80);
        buffer_print(&items, "</dd></div>");
    }
    if (items.count)
        buffer_print(out, "<div id=settings class=card><h3>%s</h3><dl>%s</dl></div>\n", title, items.items);
    free(items.items);
}
