#include "generate.h"

#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "asking.h"
#include "formats/run/run_keys.h"
#include "input_file.h"
#include "printing.h"
#include "stages/trainer/commands/stdin_lines.h"

enum { BATCH_CONTEXT = 4096 };

typedef struct {
    asking_settings asking;
    const char *prompt, *chat, *input;
    const char *prompt_field, *text_field, *ignore_fields, *encoding, *separator;
    int quoting;
    bool json, is_raw, has_lines;
} generate_settings;

#define AT(field) OPTION_AT(generate_settings, field)
static const option options[] = {
    {"prompt", AT(prompt),
     .help = "The text to continue. Without it, --chat or --input, each line of a file or pipe on standard input is "
             "one."},
    {"chat", AT(chat),
     .help = "Instead, what a user says. It goes through the chat template, and the answer is printed."},
    {"input", AT(input),
     .help = "Instead, a data file of any kind that the loader reads, or - for standard input. Each record or line "
             "gets a line with its answer, in order."},
    {"json", AT(json), .fallback = "false",
     .help = "Print a JSON line for each prompt: the new text and ids, whether the model stopped by itself, and its "
             "line in --input."},
    {"raw", AT(is_raw), .fallback = "false",
     .help = "Continue the prompts of --input as they are, without the chat template."},
    {"lines", AT(has_lines), .fallback = "false",
     .help = "Each line of --input is a prompt, even if the first looks like JSON or a table's header."},
    {"prompt-field", AT(prompt_field),
     .help = "The field of --input that holds what the user says, or several with commas. Unless set, it is the one "
             "that the run trained on, or that the loader would choose."},
    {"text-field", AT(text_field), .help = "The same, for a text to continue, or a chat's turns."},
    {"ignore-fields", AT(ignore_fields), .help = "Fields that are no part of the prompt, in place of the run's."},
    {"encoding", AT(encoding), .help = "Of --input, as loader.encoding."},
    {"separator", AT(separator), .help = "Of --input, as loader.separator."},
    {"quoting", AT(quoting), .choices = "auto|true|false", .help = "Of --input, as loader.quoting."},
    {0},
};

static generate_settings settings;
static json_t *spelled; /* the flags, by name */
static asking asked;
static text_stream stream;
static int64_t records, faults;

/* ---- One prompt at a time ---- */

static bool print_whole(const completion *made, void *unused, error *err) {
    (void)unused;
    if (made->fault)
        return fail(err, ERR_INPUT, "%s", made->fault);
    if (settings.json)
        return completion_print_json(stream.tokenizer, made, err);
    if (!text_stream_print(&stream, made, err))
        return false;
    if (settings.chat && made->stopped == STOP_LENGTH)
        completion_mention_cut(made);
    return true;
}

static bool encode_chat(token_list *ids, error *err) {
    json_t *messages = json_array();
    const bool ok = (!settings.asking.system || asking_add_message(messages, "system", settings.asking.system, err)) &&
                    asking_add_message(messages, "user", settings.chat, err) &&
                    asking_encode_chat(&asked, messages, ids, err);
    json_decref(messages);
    return ok;
}

/* The prompt is shown too, without the id that opens a text. */
static bool encode_text(const char *prompt, size_t size, token_list *ids, error *err) {
    const tokenizer *words = asked.session.tokenizer;
    if (!session_encode(&asked.session, prompt, size, ids, err))
        return false;
    for (size_t i = tokenizer_begin_id(words) >= 0; !settings.json && i < ids->count; i++)
        PUSH(&stream.lead, ids->items[i]);
    if (!ids->count && tokenizer_end_id(words) >= 0)
        PUSH(ids, tokenizer_end_id(words));
    return ids->count > 0 || fail(err, ERR_INPUT, "this tokenizer has no token to start from; give a --prompt");
}

static bool answer(const char *prompt, size_t size, error *err) {
    token_list ids = {0};
    const bool ok = (settings.chat ? encode_chat(&ids, err) : encode_text(prompt, size, &ids, err)) &&
                    completer_add(&asked.completer, (completer_prompt){&ids, .is_chat = settings.chat != NULL}, err) &&
                    completer_finish(&asked.completer, err);
    free(ids.items);
    return ok;
}

static bool input_is_redirected(void) {
    struct stat info;
    return fstat(STDIN_FILENO, &info) == 0 && (S_ISREG(info.st_mode) || S_ISFIFO(info.st_mode));
}

static bool answer_prompts(error *err) {
    completer *with = &asked.completer;
    with->is_single = with->slides = with->repeats = true;
    with->take = print_whole;
    with->on_token = settings.json ? NULL : text_stream_print_growth;
    with->context = &stream;
    const char *prompt = settings.prompt ? settings.prompt : "";
    int64_t lines = 0;
    if (!settings.prompt && !settings.chat && input_is_redirected() && !stdin_each_line(answer, NULL, &lines, err))
        return false;
    return lines > 0 || answer(prompt, strlen(prompt), err);
}

/* ---- A file ---- */

static bool print_record(const completion *made, void *unused, error *err) {
    (void)unused;
    records++;
    faults += made->fault != NULL;
    return (settings.json ? completion_print_json : completion_print_line)(stream.tokenizer, made, err);
}

/* A run that named only its response reads any form of record, since no response is needed here. */
static void add_fields_of_run(const json_t *keys, json_t *out) {
    static const char *const names[] = {"prompt_field", "text_field", "response_field", "reasoning_field",
                                        "ignore_fields"};
    for (size_t i = 0; i < COUNT(names); i++)
        json_object_set_new(out, names[i], json_text(json_get_text(keys, path_format("loader.%s", names[i]).text)));
    const char *prompt = json_get_text(out, "prompt_field"), *text = json_get_text(out, "text_field");
    json_object_set_new(out, "fields_are_optional", json_boolean(!(prompt && *prompt) && !(text && *text)));
    json_object_set_new(out, "fields_are_the_runs", json_true());
}

static bool is_named_by(const char *flag, const char *name) {
    text_list named = text_split(flag ? flag : "", ',');
    bool is_named = false;
    EACH (each, &named)
        is_named |= strcasecmp(*each, name) == 0;
    text_list_free(&named);
    return is_named;
}

/* Where a flag names the prompt, what the run kept out of its prompts still stays out, unless the flag has it. */
static void add_ignored_of_run(const json_t *keys, json_t *out) {
    const char *const lists[] = {
        settings.ignore_fields ? settings.ignore_fields : json_get_text(keys, "loader.ignore_fields"),
        json_get_text(keys, "loader.response_field"), json_get_text(keys, "loader.reasoning_field")};
    buffer ignored = {0};
    for (size_t i = 0; i < COUNT(lists); i++) {
        text_list fields = text_split(lists[i] ? lists[i] : "", ',');
        EACH (name, &fields)
            if (**name && !is_named_by(ignored.items, *name) &&
                ((!i && settings.ignore_fields) ||
                 (!is_named_by(settings.prompt_field, *name) && !is_named_by(settings.text_field, *name))))
                buffer_print(&ignored, "%s%s", ignored.count ? "," : "", *name);
        text_list_free(&fields);
    }
    json_object_set_new(out, "ignore_fields", json_text(ignored.items));
    free(ignored.items);
}

static json_t *describe_input(const json_t *keys) {
    const inference_session *session = &asked.session;
    json_t *out = json_build("{so so sb ss* sO*}", "tokenizer", json_text(session->tokenizer_source.text),
                             "adapter_folder", json_text(session->tokenizer_adapter.text), "is_raw", settings.is_raw,
                             "system", settings.asking.system, "variables", asked.variables);
    json_object_set_new(out, "has_lines", json_boolean(settings.has_lines));
    const bool names_prompt = settings.prompt_field || settings.text_field;
    if (!names_prompt)
        add_fields_of_run(keys, out);
    const char *const flags[][2] = {
        {"prompt_field", settings.prompt_field},   {"text_field", settings.text_field},
        {"ignore_fields", settings.ignore_fields}, {"encoding", settings.encoding},
        {"separator", settings.separator},         {"quoting", json_get_text(spelled, "quoting")}};
    for (size_t i = 0; i < COUNT(flags); i++)
        if (flags[i][1])
            json_object_set_new(out, flags[i][0], json_text(flags[i][1]));
    if (names_prompt)
        add_ignored_of_run(keys, out);
    return out;
}

static bool answer_file(int *exit_code, error *err) {
    run_keys keys;
    bool ok = run_keys_read(asked.weights.text, &keys, err);
    json_t *described = describe_input(keys.values);
    asked.completer.take = print_record;
    asked.completer.least_context = BATCH_CONTEXT;
    ok = ok && input_file_complete(&asked.completer, settings.input, described, exit_code, err);
    json_decref(described);
    json_decref(keys.values);
    return ok && (*exit_code || !faults ||
                  fail(err, ERR_INPUT, "%s of %s records got an error in place of an answer", figure_count(faults).text,
                       figure_count(records).text));
}

/* ---- The command ---- */

static bool check_flags(error *err) {
    static const char *const of_file[] = {"encoding", "separator", "quoting"};
    static const char *const of_input[] = {"prompt-field", "text-field", "ignore-fields"};
    const char *const given = settings.chat ? "--chat" : settings.prompt ? "--prompt" : NULL;
    const bool is_piped = text_equal(settings.input, "-");
    if (settings.chat && settings.prompt)
        return fail(err, ERR_INPUT, "give --prompt or --chat, not both");
    if (given && settings.input)
        return fail(err, ERR_INPUT, "give %s or --input, not both", given);
    for (size_t i = 0; i < COUNT(of_file); i++)
        if ((!settings.input || is_piped) && json_get_text(spelled, of_file[i]))
            return fail(err, ERR_INPUT, "--%s needs --input with a file", of_file[i]);
    for (size_t i = 0; i < COUNT(of_input); i++)
        if (!settings.input && json_get_text(spelled, of_input[i]))
            return fail(err, ERR_INPUT, "--%s needs --input", of_input[i]);
    for (size_t i = 0; i < COUNT(of_input); i++)
        if (settings.has_lines && json_get_text(spelled, of_input[i]))
            return fail(err, ERR_INPUT, "give --%s or --lines, not both", of_input[i]);
    if (settings.has_lines && (settings.separator || json_get_text(spelled, "quoting")))
        return fail(err, ERR_INPUT, "give %s or --lines, not both", settings.separator ? "--separator" : "--quoting");
    if ((settings.is_raw || settings.has_lines) && !settings.input)
        return fail(err, ERR_INPUT, "%s needs --input", settings.is_raw ? "--raw" : "--lines");
    if (!settings.chat && (!settings.input || settings.is_raw) && (settings.asking.system || settings.asking.variables))
        return fail(err, ERR_INPUT, "%s needs --chat, or --input without --raw",
                    settings.asking.system ? "--system" : "--chat-template-kwargs");
    return is_piped || (!given && !settings.input) || stdin_refuse_file(given ? given : "--input", err);
}

int generate_main(int argc, char **argv) {
    option *rows = asking_add_options(options);
    text_list words = options_command_values(argc, argv, "MODEL_OR_RUN",
                                             "Continues a text, answers in a chat, or answers each record of a file.",
                                             rows, &settings, &spelled);
    error err;
    int exit_code = 0;
    bool ok = check_flags(&err) && asking_open(&asked, words.items[0], &settings.asking, spelled, &err);
    stream.tokenizer = asked.session.tokenizer;
    ok = ok && (settings.input ? answer_file(&exit_code, &err) : answer_prompts(&err));
    text_list_free(&words);
    free(rows);
    return ok ? exit_code : error_print("gradpipe generate", &err);
}
