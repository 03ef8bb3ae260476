#include "line_editor.h"

#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <signal.h>
#include <unistd.h>

#include "base/decoder.h"
#include "base/text.h"

enum { REMEMBERED_LINES = 1000 };

static EditLine *editor; /* NULL without a terminal */
static History *past;
static const char *shown_prompt;
static volatile sig_atomic_t is_interrupted;

static void note_interrupt(int number) {
    (void)number;
    is_interrupted = true;
}

static const char *give_prompt(EditLine *unused) {
    (void)unused;
    return shown_prompt;
}

/* libedit drops whatever the locale cannot spell, and a model's text is UTF-8 in any case. */
static void use_utf8(void) {
    if (!setlocale(LC_CTYPE, "") || !text_equal(nl_langinfo(CODESET), "UTF-8"))
        setlocale(LC_CTYPE, "C.UTF-8");
}

bool line_editor_open(void) {
    if (!isatty(STDIN_FILENO))
        return false;
    use_utf8();
    past = history_init();
    editor = el_init("gradpipe", stdin, isatty(STDOUT_FILENO) ? stdout : stderr, stderr);
    if (!past || !editor)
        die("out of memory for the line editor");
    history(past, &(HistEvent){0}, H_SETSIZE, REMEMBERED_LINES);
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_HIST, history, past);
    el_set(editor, EL_PROMPT, give_prompt);
    el_set(editor, EL_SIGNAL, 1);
    el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(editor, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(editor, EL_BIND, "^I", "ed-insert", NULL);
    el_set(editor, EL_BIND, "\\e[3~", "ed-delete-next-char", NULL);
    el_source(editor, NULL);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt, .sa_flags = SA_RESTART}, NULL);
    return true;
}

void line_editor_close(void) {
    if (!editor)
        return;
    el_end(editor);
    history_end(past);
    editor = NULL;
}

static line_outcome read_edited(buffer *out) {
    int count;
    const char *line = el_gets(editor, &count);
    if (!line || count <= 0) {
        fputc('\n', stderr);
        return is_interrupted ? LINE_INTERRUPTED : LINE_ENDED;
    }
    buffer_print(out, "%s", line);
    return LINE_READ;
}

static line_outcome read_plain(buffer *out) {
    char *line = NULL;
    const ssize_t size = getline(&line, &(size_t){0}, stdin);
    const size_t mark = size > 0 ? text_mark_bytes(line, (size_t)size) : 0;
    if (size > 0)
        buffer_append(out, line + mark, (size_t)size - mark);
    free(line);
    return size > 0 ? LINE_READ : LINE_ENDED;
}

line_outcome line_editor_read(const char *prompt, buffer *out) {
    shown_prompt = prompt;
    is_interrupted = false;
    out->count = 0;
    buffer_append(out, "", 0);
    const line_outcome outcome = editor ? read_edited(out) : read_plain(out);
    while (out->count && (out->items[out->count - 1] == '\n' || out->items[out->count - 1] == '\r'))
        out->items[--out->count] = '\0';
    if (editor && out->count)
        history(past, &(HistEvent){0}, H_ENTER, out->items);
    return outcome;
}

bool line_editor_was_interrupted(void) {
    return is_interrupted;
}
