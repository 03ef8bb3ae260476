#include "chat.h"

#include "asking.h"
#include "base/words.h"
#include "line_editor.h"
#include "printing.h"

enum { ANSWER_TOKENS = 2048, FIRST_CONTEXT = 8192 };

#define BLOCK_MARK "\"\"\""
#define CONTEXT_ADVICE "/clear starts a new chat, and /undo takes back the last exchange"

static const char help[] =
    "/clear          starts a new chat\n"
    "/undo           takes back your last message and its answer\n"
    "/system [TEXT]  starts a new chat with this system's message, or with none\n"
    "/exit           leaves, as Ctrl-D does\n" BLOCK_MARK "             opens and closes a message of several lines\n"
    "Ctrl-C stops an answer. To begin a message with a slash, type two.\n";

static asking asked;
static text_stream stream;
static json_t *messages;
static size_t opening; /* how many of them are the system's */
static bool is_interactive;

/* ---- Answering ---- */

/* An answer that was cut short stays in the chat as far as it was shown. */
static bool keep_answer(const completion *made, void *unused, error *err) {
    (void)unused;
    if (made->fault)
        return fail(err, ERR_INPUT, "%s", made->fault);
    json_array_append_new(
        messages, json_build("{ss so}", "role", "assistant", "content", completion_text(stream.tokenizer, &made->ids)));
    if (!text_stream_print(&stream, made, err))
        return false;
    if (made->stopped == STOP_CONTEXT)
        text_print_line(stderr, "[the context is full: the model reads at most %s tokens; " CONTEXT_ADVICE "]",
                        figure_count(inference_context(&asked.session.model)).text);
    else if (made->stopped == STOP_LENGTH && line_editor_was_interrupted())
        text_print_line(stderr, "[stopped]");
    else if (made->stopped == STOP_LENGTH)
        completion_mention_cut(made);
    return true;
}

static bool encode_turn(const char *said, token_list *ids, error *err) {
    const int64_t context = inference_context(&asked.session.model);
    const bool is_first = json_array_size(messages) == opening;
    if (!asking_add_message(messages, "user", said, err) || !asking_encode_chat(&asked, messages, ids, err))
        return false;
    if ((int64_t)ids->count > context)
        return fail(err, ERR_INPUT,
                    "the context is full: with this message the chat has %s tokens, and the model reads at most %s; %s",
                    figure_count((int64_t)ids->count).text, figure_count(context).text,
                    is_first ? "say less" : CONTEXT_ADVICE);
    return completer_count_tokens(&asked.completer, (completer_prompt){ids, .is_chat = true}, &(int64_t){0}, err);
}

static void keep_first_messages(size_t count) {
    while (json_array_size(messages) > count)
        json_array_remove(messages, json_array_size(messages) - 1);
}

/* A script's later lines count on the earlier ones, so only a person may go on after a mistake. */
static bool tell_mistake(const error *err) {
    if (is_interactive)
        text_print_line(stderr, "[%s]", err->text);
    return is_interactive;
}

static bool answer(const char *said, error *err) {
    completer *with = &asked.completer;
    const size_t before = json_array_size(messages);
    token_list ids = {0};
    const bool is_accepted = encode_turn(said, &ids, err);
    bool ok = is_accepted ? completer_add(with, (completer_prompt){&ids, .is_chat = true}, err) : tell_mistake(err);
    free(ids.items);
    if (!is_accepted)
        keep_first_messages(before);
    while (ok && completer_is_busy(with))
        ok = line_editor_was_interrupted() ? completer_interrupt(with, err) : completer_step(with, err);
    if (ok && is_interactive)
        fputc('\n', stderr);
    return ok;
}

/* ---- The user's side ---- */

static bool begin(const char *system, error *err) {
    json_array_clear(messages);
    const bool ok = !system || !*system || asking_add_message(messages, "system", system, err);
    opening = json_array_size(messages);
    return ok;
}

static bool obey(const char *order, error *err) {
    const size_t count = json_array_size(messages);
    if (text_equal(order, "/help")) {
        fputs(help, stderr);
    } else if (text_equal(order, "/clear")) {
        keep_first_messages(opening);
    } else if (text_equal(order, "/undo")) {
        if (count == opening)
            return fail(err, ERR_INPUT, "there is nothing to take back");
        keep_first_messages(count - 2);
    } else if (text_equal(order, "/system") || text_starts(order, "/system ")) {
        const char *text = order + strlen("/system");
        return begin(text + strspn(text, " "), err);
    } else if (text_is_among(order, strcspn(order, " \t"), "/help|/clear|/undo|/exit|/quit")) {
        return fail(err, ERR_INPUT, "%.*s takes nothing after it", (int)strcspn(order, " \t"), order);
    } else {
        return fail(err, ERR_INPUT, "there is no command %.*s; /help lists them", (int)strcspn(order, " "), order);
    }
    return true;
}

/* `line` starts with the mark, and becomes all that stands between that and the next. */
static line_outcome read_block(buffer *line) {
    const size_t mark = strlen(BLOCK_MARK);
    buffer more = {0};
    line_outcome outcome = LINE_READ;
    buffer_drop_front(line, mark);
    while (!text_ends(line->items, BLOCK_MARK) && (outcome = line_editor_read("... ", &more)) == LINE_READ)
        buffer_print(line, "%s%s", line->count ? "\n" : "", more.items);
    free(more.items);
    line->count -= outcome == LINE_READ ? mark : 0;
    line->count -= line->count && line->items[line->count - 1] == '\n';
    line->items[line->count] = '\0';
    return outcome == LINE_INTERRUPTED ? outcome : LINE_READ;
}

static bool converse(error *err) {
    buffer line = {0};
    bool ok = true;
    for (line_outcome outcome; ok && (outcome = line_editor_read(">>> ", &line)) != LINE_ENDED;) {
        const bool is_block = text_starts(line.items, BLOCK_MARK), has_slash = !is_block && *line.items == '/';
        outcome = is_block ? read_block(&line) : outcome;
        char *order = text_trimmed(line.items, line.count);
        const bool leaves = has_slash && (text_equal(order, "/exit") || text_equal(order, "/quit"));
        if (outcome == LINE_INTERRUPTED)
            text_print_line(stderr, "[Ctrl-D or /exit leaves]");
        else if (has_slash && order[1] != '/')
            ok = leaves || obey(order, err) || tell_mistake(err);
        else if (*order)
            ok = answer(line.items + has_slash, err);
        free(order);
        if (leaves)
            break;
    }
    free(line.items);
    return ok;
}

static bool chat(const char *typed, const asking_settings *settings, const json_t *given, error *err) {
    completer *with = &asked.completer;
    messages = json_array();
    if (!asking_open(&asked, typed, settings, given, err) || !session_chat(&asked.session, err) ||
        !begin(settings->system, err))
        return false;
    stream.tokenizer = asked.session.tokenizer;
    with->is_single = true;
    with->usual_chat_tokens = ANSWER_TOKENS;
    with->least_context = FIRST_CONTEXT;
    with->take = keep_answer;
    with->on_token = text_stream_print_growth;
    with->context = &stream;
    if (!completer_make_room(with, 1, err))
        return false;
    if (chat_is_default(asked.session.chat))
        text_print_line(stderr, "gradpipe chat: %s has no chat template, so it may never have seen a chat", typed);
    is_interactive = line_editor_open();
    if (is_interactive)
        text_print_line(stderr, "Chatting with %s%s. /help lists the commands, and Ctrl-D leaves.",
                        settings->is_base ? "the base of " : "", typed);
    const bool ok = converse(err);
    line_editor_close();
    return ok;
}

int chat_main(int argc, char **argv) {
    static asking_settings settings;
    option *rows = asking_add_options((const option[]){{0}});
    json_t *given;
    text_list words = options_command_values(
        argc, argv, "MODEL_OR_RUN", "A conversation in the terminal. From a file or a pipe, each line is a turn.", rows,
        &settings, &given);
    error err;
    const bool ok = chat(words.items[0], &settings, given, &err);
    text_list_free(&words);
    json_decref(given);
    free(rows);
    return ok ? 0 : error_print("gradpipe chat", &err);
}
