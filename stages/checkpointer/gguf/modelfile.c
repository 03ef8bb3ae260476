#include "modelfile.h"

#include <utf8proc.h>

#include "text/tokenizer/pipeline.h"

/* A Modelfile has no escapes: a quote ends a value, and Ollama drops whatever is not printable. */
static bool can_be_quoted(text_slice text) {
    if (text_valid_utf8(text.text, text.size) < text.size)
        return false;
    for (size_t at = 0; at < text.size;) {
        const int32_t code = unicode_next(text.text, &at);
        const char kind = *utf8proc_category_string(code);
        if (code == '"' || kind == 'C' || (kind == 'Z' && code != ' '))
            return false;
    }
    return text.size > 0;
}

bool modelfile_check_name(const char *gguf_name, error *err) {
    return can_be_quoted((text_slice){gguf_name, strlen(gguf_name)}) ||
           fail(err, ERR_INPUT, "Ollama's Modelfile cannot name %s; leave out quotes and control characters",
                gguf_name);
}

/* ---- The template ---- */

/* What a template writes around the turns of a chat with these roles: one text more than there are turns. It is empty
 * unless each turn is written once, and in order. */
static text_list find_joints(const gguf_text *text, const char *roles) {
    text_list joints = {0};
    char *prompt = gguf_text_trial_prompt(text, roles);
    const char *rest = prompt;
    const text_slice begin = token_name(text->words, text->words->begin_id);
    if (rest && text->adds_begin && strncmp(rest, begin.text, begin.size) == 0) /* Ollama adds it */
        rest += begin.size;
    for (size_t i = 0; rest && roles[i]; i++) {
        const char *said = strstr(rest, GGUF_SAID);
        if (said)
            PUSH(&joints, text_format("%.*s", (int)(said - rest), rest));
        rest = said && said[strlen(GGUF_SAID)] == (char)('0' + i) ? said + strlen(GGUF_SAID) + 1 : NULL;
    }
    if (rest && !strstr(rest, GGUF_SAID)) {
        PUSH(&joints, text_copy(rest));
    } else {
        text_list_free(&joints);
        joints = (text_list){0};
    }
    free(prompt);
    return joints;
}

/* What stands before a turn, by its role and the one before it; and after the last. */
typedef struct {
    const char *first_system, *user_after_system, *first_user, *assistant, *later_user, *ending;
} turn_joints;

static bool agrees(const gguf_text *text, const turn_joints *known, const char *roles) {
    text_list found = find_joints(text, roles);
    bool all = found.count > 0;
    for (size_t i = 0; all && i < found.count; i++)
        all = text_equal(found.items[i], !roles[i]             ? known->ending
                                         : roles[i] == 's'     ? known->first_system
                                         : roles[i] == 'a'     ? known->assistant
                                         : i == 0              ? known->first_user
                                         : roles[i - 1] == 's' ? known->user_after_system
                                                               : known->later_user);
    text_list_free(&found);
    return all;
}

/* As a constant of Go's, in which nothing is an action and nothing ends the Modelfile's quotes. */
static void append_constant(buffer *out, const char *text) {
    if (!*text)
        return;
    buffer_print(out, "{{ \"");
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at == '\n')
            buffer_print(out, "\\n");
        else if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\')
            buffer_print(out, "\\x%02x", *at);
        else
            buffer_append(out, at, 1);
    }
    buffer_print(out, "\" }}");
}

static void append_branch(buffer *out, const char *action, const char *text) {
    buffer_print(out, "\n{{- %s }}", action);
    append_constant(out, text);
}

static void append_template(buffer *out, const turn_joints *joints) {
    buffer_print(out, "TEMPLATE \"\"\"{{- $before := \"none\" }}\n{{- range .Messages }}");
    append_branch(out, "if eq .Role \"assistant\"", joints->assistant);
    append_branch(out, "else if and (eq $before \"none\") (eq .Role \"system\")", joints->first_system);
    append_branch(out, "else if eq $before \"none\"", joints->first_user);
    append_branch(out, "else if eq $before \"system\"", joints->user_after_system);
    append_branch(out, "else", joints->later_user);
    buffer_print(out, "\n{{- end }}{{ .Content }}{{ $before = .Role }}\n{{- end }}");
    append_branch(out, "if ne $before \"assistant\"", joints->ending);
    buffer_print(out, "{{ end }}\"\"\"\n");
}

static void write_template(buffer *out, const gguf_text *text, text_list *notes) {
    text_list plain = find_joints(text, "uau"), guided = find_joints(text, "su");
    turn_joints joints = {0};
    if (plain.count) /* where the template has no place for a system's message, that opens the user's */
        joints = (turn_joints){guided.count ? guided.items[0] : plain.items[0],
                               guided.count ? guided.items[1] : "\n\n",
                               plain.items[0],
                               plain.items[1],
                               plain.items[2],
                               plain.items[3]};
    if (plain.count && agrees(text, &joints, "u") && agrees(text, &joints, "uauau")) {
        append_template(out, &joints);
        if (guided.count && !(agrees(text, &joints, "su") && agrees(text, &joints, "suau")))
            PUSH(notes,
                 text_copy("the chat template moves a system's message as a chat grows; the Modelfile does not"));
    } else {
        PUSH(notes, text_copy("the chat template cannot be rewritten for Ollama; add a TEMPLATE to the Modelfile"));
    }
    text_list_free(&plain);
    text_list_free(&guided);
}

static void note_lost_settings(const sampling *rules, text_list *notes) {
    const struct {
        const char *key;
        bool is_set;
    } settings[] = {{"no_repeat_ngram_size", rules->no_repeat_ngram_size > 0},
                    {"min_new_tokens", rules->min_new_tokens > 0},
                    {"min_length", rules->min_length > 0},
                    {"suppress_tokens", rules->suppressed.count > 0},
                    {"begin_suppress_tokens", rules->suppressed_first.count > 0},
                    {"bad_words_ids", json_array_size(rules->bad_words) > 0}};
    for (size_t i = 0; i < COUNT(settings); i++)
        if (settings[i].is_set)
            PUSH(notes, text_format("neither a GGUF file nor a Modelfile has a place for %s, so answers may differ",
                                    settings[i].key));
}

char *modelfile_text(const gguf_text *text, const char *gguf_name, text_list *notes) {
    const sampling *rules = &text->rules;
    buffer out = {0};
    buffer_print(&out, "FROM \"./%s\"\n", gguf_name);
    if (text->chat)
        write_template(&out, text, notes);
    else
        buffer_print(&out, "TEMPLATE \"\"\"{{ .Prompt }}\"\"\"\n");
    EACH (id, &rules->stop_ids) { /* one that cannot be quoted still stops it, by its id in the GGUF file */
        const text_slice name = added_content(&text->words->added, *id);
        if (can_be_quoted(name))
            buffer_print(&out, "PARAMETER stop \"%.*s\"\n", (int)name.size, name.text);
    }
    if (text->states_sampling)
        buffer_print(&out,
                     "PARAMETER temperature %g\nPARAMETER top_k %" PRId64
                     "\nPARAMETER top_p %g\nPARAMETER min_p %g\nPARAMETER repeat_penalty %g\n",
                     rules->temperature, rules->top_k, rules->top_p, rules->min_p, rules->repetition_penalty);
    if (text->states_sampling && rules->max_new_tokens)
        buffer_print(&out, "PARAMETER num_predict %" PRId64 "\n", rules->max_new_tokens);
    note_lost_settings(rules, notes);
    return out.items;
}
