#include "samples.h"

#include "html.h"

static void add_passage(buffer *out, const char *kind, const passage *text) {
    buffer_print(out, "<div class='passage %s' dir=auto>", kind);
    EACH (line, &text->lines) {
        buffer_print(out, "%s", line == text->lines.items ? "" : "\n");
        html_name(out, *line, SIZE_MAX);
    }
    if (text->lines.count == 1 && !*text->lines.items[0])
        buffer_print(out, "<small>(empty)</small>");
    buffer_print(out, "%s</div>", text->is_cut ? "<small> … the rest is in metrics.jsonl</small>" : "");
}

/* `run` may be NULL. */
static void add_answer(buffer *out, const char *run, const sample_answer *answer) {
    buffer_print(out, "<div class=turn><small>");
    if (run) {
        buffer_print(out, "<bdi>");
        html_name(out, run, 80);
        buffer_print(out, "</bdi>, ");
    }
    buffer_print(out, "step %s</small>", figure_count(answer->step).text);
    add_passage(out, "answer", &answer->text);
    buffer_print(out, "</div>\n");
}

static const sample_answer *newest(const sampled_prompt *prompt) {
    return &prompt->answers.items[prompt->answers.count - 1];
}

static void open_card(buffer *out, const sampled_prompt *prompt) {
    buffer_print(out, "<div class='card sample'>");
    add_passage(out, "prompt", &prompt->prompt);
}

void report_samples(buffer *out, const history *past) {
    if (!past->samples.prompts.count)
        return;
    buffer_print(out, "<h2>Samples</h2>\n<div id=samples>");
    EACH (prompt, &past->samples.prompts) {
        const size_t earlier = prompt->answers.count - 1;
        open_card(out, prompt);
        add_answer(out, NULL, newest(prompt));
        if (earlier) {
            buffer_print(out, "<details><summary>Earlier answers <small>%zu", earlier);
            if ((int64_t)earlier < prompt->count - 1)
                buffer_print(out, " of %s", figure_count(prompt->count - 1).text);
            buffer_print(out, "</small></summary>");
            for (size_t i = earlier; i-- > 0;)
                add_answer(out, NULL, &prompt->answers.items[i]);
            buffer_print(out, "</details>");
        }
        buffer_print(out, "</div>\n");
    }
    if (past->samples.has_more_prompts)
        buffer_print(out, "<p><small>These are the first %d prompts; metrics.jsonl has the others.</small></p>",
                     SAMPLE_PROMPTS);
    buffer_print(out, "</div>\n");
}

static const sampled_prompt *find(const history *past, uint64_t hash) {
    EACH (prompt, &past->samples.prompts)
        if (prompt->hash == hash)
            return prompt;
    return NULL;
}

void report_samples_compared(buffer *out, history *const *pasts, const char *const *names, size_t count) {
    size_t shown = 0;
    for (size_t first = 0; first < count; first++) {
        EACH (prompt, &pasts[first]->samples.prompts) {
            bool is_new = shown < SAMPLE_PROMPTS;
            for (size_t i = 0; i < first; i++)
                is_new &= !find(pasts[i], prompt->hash);
            if (!is_new)
                continue;
            buffer_print(out, "%s", shown++ ? "" : "<h2>Samples</h2>\n<div id=samples>");
            open_card(out, prompt);
            for (size_t i = first; i < count; i++)
                if (find(pasts[i], prompt->hash))
                    add_answer(out, names[i], newest(find(pasts[i], prompt->hash)));
            buffer_print(out, "</div>\n");
        }
    }
    buffer_print(out, "%s", shown ? "</div>\n" : "");
}
