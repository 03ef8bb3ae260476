#include "predict.h"

#include "file_answers.h"
#include "formats/run/run_keys.h"
#include "stages/trainer/commands/stdin_lines.h"
#include "text/tokenizer/unknown_tokens.h"

typedef struct {
    const char *text, *prompt, *pair, *input, *out;
    const char *text_field, *pair_field, *ignore_fields, *encoding, *separator;
    int quoting;
    int64_t most_tokens, top;
    double threshold;
    bool pairs, json, verbatim;
    double max_unknown;
    session_settings session;
} predict_settings;

#define AT(field) OPTION_AT(predict_settings, field)
static const option options[] = {
    {"text", AT(text), .help = "The text to classify. Without it or --input, each line of standard input is one."},
    {"prompt", AT(prompt), .help = "The same as --text."},
    {"pair", AT(pair), .help = "With --text, the second text of a pair."},
    {"pairs", AT(pairs), .fallback = "false",
     .help =
         "Each line of standard input is two texts with a tab between. A model that was trained on pairs implies it."},
    {"input", AT(input),
     .help = "A table or JSON, of any kind that the loader reads. Its records are written again, with the answers in "
             "new columns."},
    {"out", AT(out),
     .help = "The file for those records, in place of standard output. Its ending may choose .csv, .tsv, .jsonl or "
             ".json."},
    {"text-field", AT(text_field),
     .help = "The column of --input that holds the text, or several with commas. Unless set, it is the one that the "
             "run trained on, or that the loader would choose."},
    {"pair-field", AT(pair_field), .help = "The same, for the second text of a pair."},
    {"ignore-fields", AT(ignore_fields),
     .help = "Columns that are not the text, besides those that the run ignored. They are written out all the same."},
    {"encoding", AT(encoding), .help = "Of --input, as loader.encoding."},
    {"separator", AT(separator), .help = "Of --input, as loader.separator."},
    {"quoting", AT(quoting), .choices = "auto|true|false", .help = "Of --input, as loader.quoting."},
    {"verbatim", AT(verbatim), .fallback = "false",
     .help = "Put no ' before the cells of a table that a spreadsheet would take for formulas."},
    {"seq-len", AT(most_tokens), .min = 1, .max = 1 << 24,
     .help =
         "A longer text is cut, as is one over the model's limit. Unless set, it is the length that the classifier was "
         "trained at."},
    {"max-unknown", AT(max_unknown), .fallback = USUAL_MAX_UNKNOWN, .max = 1,
     .help = "It stops if the tokenizer does not know more than this share of the tokens."},
    {"top", AT(top), .min = 1, .help = "How many labels to give, the likeliest first; 1 unless set."},
    {"threshold", AT(threshold), .max = 1,
     .help = "Where a text has several labels, it gets those whose probability is above this; 0.5 unless set."},
    {"json", AT(json), .fallback = "false",
     .help = "Print a JSON line for each text or image: label, with --top also labels, and probabilities and logits by "
             "class. With --input, "
             "write the records as JSON lines."},
    SESSION_OPTIONS(predict_settings),
    {0},
};

static predict_settings settings;
static json_t *spelled;      /* the flags, by name */
static json_t *trained_with; /* the keys of the run that the model is from */
static head_texts texts;     /* that the model was trained on */
static inference_session session;
static answer_rules rules;
static text_queue queue = {&session, .settings = &settings.session};

static bool flush_output(error *err) {
    return (fflush(stdout) == 0 && !ferror(stdout)) || fail_errno(err, ERR_SYSTEM, "writing standard output");
}

static void print_answer(const float *logits, void *file) {
    (settings.json ? answer_print_json : answer_print)(&rules, file, logits);
}

/* ---- Images ---- */

static bool answer_image(const char *path, error *err) {
    const image_framing *framing = &session.model.framing;
    uint8_t *pixels = NEW_ARRAY(uint8_t, framing->size * framing->size * PIXEL_CHANNELS);
    const bool ok = image_load(path_expand(path).text, framing, pixels, err);
    if (ok)
        print_answer(inference_image_logits(&session.model, pixels), (void *)path);
    free(pixels);
    return ok && flush_output(err);
}

static bool answer_image_line(const char *text, size_t size, error *err) {
    if (size)
        return answer_image(path_format("%.*s", (int)MIN(size, PATH_MAX), text).text, err);
    print_answer(NULL, NULL);
    return flush_output(err);
}

/* Without files, each line of standard input names one. */
static bool predict_images(const text_list *words, error *err) {
    if (settings.text || settings.input || settings.pairs)
        return fail(err, ERR_INPUT, "%s reads images, not text; name their files", words->items[0]);
    bool ok = session_load(&session, &settings.session, 1, err);
    for (size_t i = 1; i < words->count; i++)
        ok = ok && answer_image(words->items[i], err);
    return ok && (words->count > 1 || stdin_each_line(answer_image_line, NULL, &(int64_t){0}, err));
}

/* ---- Texts ---- */

static bool queue_line(const char *text, size_t size, error *err) {
    const char *tab = settings.pairs ? memchr(text, '\t', size) : NULL, *end = text + size;
    if (size == (tab != NULL)) {
        text_queue_add_blank(&queue);
        return true;
    }
    if (settings.pairs && (!tab || memchr(tab + 1, '\t', (size_t)(end - tab - 1))))
        return fail(err, ERR_INPUT, "%sa pair is two texts with one tab between them",
                    texts == TEXTS_PAIR ? "the model was trained on pairs, and " : "");
    return text_queue_add(&queue, (text_slice){text, (size_t)((tab ? tab : end) - text)},
                          tab ? (text_slice){tab + 1, (size_t)(end - tab - 1)} : (text_slice){0}, err) &&
           (!ferror(stdout) || flush_output(err));
}

static bool answer_queued(error *err) {
    if (!text_queue_check(&queue, err))
        return false;
    text_queue_flush(&queue);
    return flush_output(err);
}

/* The lines before a bad one get their answers too. */
static bool predict_lines(error *err) {
    settings.pairs |= texts == TEXTS_PAIR;
    if (!text_queue_load(&queue, err))
        return false;
    const bool ok = stdin_each_line(queue_line, answer_queued, &(int64_t){0}, err);
    return !queue.has_failed && answer_queued(ok ? err : &(error){0}) && ok;
}

static bool predict_text(const char *typed, error *err) {
    if (!settings.pair && texts == TEXTS_PAIR)
        return fail(err, ERR_INPUT, "%s was trained on pairs of texts; give the second with --pair", typed);
    return text_queue_add(&queue, (text_slice){settings.text, strlen(settings.text)},
                          (text_slice){settings.pair, settings.pair ? strlen(settings.pair) : 0}, err) &&
           answer_queued(err);
}

/* A field that a flag names is read even if the run ignored it. */
static json_t *ignored_fields(void) {
    const char *of_run =
        settings.text_field || settings.pair_field ? NULL : json_get_text(trained_with, "loader.ignore_fields");
    if (!of_run || !settings.ignore_fields)
        return json_text(of_run ? of_run : settings.ignore_fields);
    char *both = text_format("%s,%s", of_run, settings.ignore_fields);
    json_t *names = json_text(both);
    free(both);
    return names;
}

/* A run's one text may have another name here. Where it read several columns, a guess could lose one of them. */
static json_t *describe_input(void) {
    const char *text = settings.text_field ? settings.text_field : json_get_text(trained_with, "loader.text_field");
    const char *pair = settings.pair_field ? settings.pair_field : json_get_text(trained_with, "loader.pair_field");
    return json_build("{so sb sb ss* ss* ss* so so so so ss* sb}", "added", answer_columns(&rules), "json",
                      settings.json, "verbatim", settings.verbatim, "encoding", json_get_text(spelled, "encoding"),
                      "separator", json_get_text(spelled, "separator"), "quoting", json_get_text(spelled, "quoting"),
                      "text_field", json_text(text), "pair_field", json_text(pair), "label_field",
                      json_text(json_get_text(trained_with, "loader.label_field")), "ignore_fields", ignored_fields(),
                      HEAD_TEXTS_KEY, head_texts_name(texts), "fields_are_optional",
                      !settings.text_field && !pair && text && !strchr(text, ','));
}

/* The run's seq_len, which an export has as its tokenizer's model_max_length; else no limit. */
static int64_t trained_length(void) {
    const char *of_run = json_get_text(trained_with, "loader.seq_len");
    const int64_t length = of_run ? strtoll(of_run, NULL, 10)
                                  : json_integer_value(tokenizer_setting(session.tokenizer, "model_max_length"));
    return length > 0 ? length : INT64_MAX;
}

/* Weights that do not say what they were trained on may still be from a run that named its second text. */
static bool settle_texts(const char *typed, error *err) {
    const char *flag = settings.pair         ? "--pair"
                       : settings.pairs      ? "--pairs"
                       : settings.pair_field ? "--pair-field"
                                             : NULL;
    texts = session.model.tuning.texts;
    if (!texts && json_get_text(trained_with, "loader.pair_field"))
        texts = TEXTS_PAIR;
    return texts != TEXTS_SINGLE || !flag ||
           fail(err, ERR_INPUT, "%s gives a second text, and %s was trained on single texts", flag, typed);
}

static bool predict_texts(const char *typed, int *exit_code, error *err) {
    run_keys keys;
    const bool has_keys = run_keys_read(session_weights_folder(&session), &keys, err);
    trained_with = keys.values;
    if (!has_keys || !settle_texts(typed, err))
        return false;
    queue.most_tokens = MIN(settings.most_tokens == OPTION_UNSET ? trained_length() : settings.most_tokens,
                            inference_context(&session.model));
    queue.max_unknown = settings.max_unknown;
    queue.take = print_answer;
    session.model.takes_batches = !settings.text;
    if (!settings.input)
        return settings.text ? predict_text(typed, err) : predict_lines(err);
    if (!answer_file(&queue, &rules, settings.input, settings.out, describe_input(), exit_code, err))
        return false;
    if (queue.cut && !*exit_code)
        text_print_line(stderr, "gradpipe predict: texts that were cut at %s tokens: %s",
                        figure_count(queue.most_tokens).text, figure_count(queue.cut).text);
    return true;
}

/* ---- The command ---- */

static bool check_flags(error *err) {
    static const char *const of_input[] = {"out",      "text-field", "pair-field", "ignore-fields",
                                           "encoding", "separator",  "quoting"};
    if (settings.text && settings.prompt)
        return fail(err, ERR_INPUT, "--text and --prompt are the same thing; give one");
    settings.text = settings.text ? settings.text : settings.prompt;
    for (size_t i = 0; i < COUNT(of_input); i++)
        if (!settings.input && json_get_text(spelled, of_input[i]))
            return fail(err, ERR_INPUT, "--%s needs --input", of_input[i]);
    if (settings.verbatim && !settings.input)
        return fail(err, ERR_INPUT, "--verbatim needs --input");
    if (settings.text && settings.input)
        return fail(err, ERR_INPUT, "--text and --input both say what to classify; give one");
    if (settings.pair && !settings.text)
        return fail(err, ERR_INPUT, "--pair needs --text; a file has --pair-field, and standard input --pairs");
    return !settings.pairs || (!settings.text && !settings.input) ||
           fail(err, ERR_INPUT, "--pairs is for standard input; --text has --pair, and --input has --pair-field");
}

static bool settle_rules(const char *typed, error *err) {
    const model_tuning *tuning = &session.model.tuning;
    const bool has_top = settings.top != OPTION_UNSET, has_threshold = settings.threshold != OPTION_UNSET;
    if (!tuning->classes)
        return fail(err, ERR_INPUT, "%s has no classification head%s", typed,
                    session.model.architecture.input == INPUT_PIXELS || session.model.architecture.is_encoder
                        ? "; train one on labelled data first"
                        : "; `gradpipe generate` continues a text");
    rules = (answer_rules){tuning->classes, tuning->problem, has_top ? settings.top : 0,
                           has_threshold ? settings.threshold : 0.5};
    if (has_top && rules.problem == HEAD_REGRESSION)
        return fail(err, ERR_INPUT, "--top counts labels, and %s predicts numbers", typed);
    if (has_threshold && rules.problem != HEAD_MULTI_LABEL)
        return fail(err, ERR_INPUT, "--threshold is for a model that gives a text several labels, and %s is none",
                    typed);
    return !has_top || !has_threshold || fail(err, ERR_INPUT, "--top and --threshold both choose the labels; give one");
}

static bool predict(const text_list *words, int *exit_code, error *err) {
    const char *typed = words->items[0];
    const char *given = settings.text      ? "--text"
                        : settings.prompt  ? "--prompt"
                        : settings.input   ? "--input"
                        : words->count > 1 ? "the image files"
                                           : NULL;
    if (!check_flags(err) || (given && !stdin_refuse_file(given, err)) ||
        !session_open(&session, typed, &settings.session, err) || !settle_rules(typed, err))
        return false;
    if (session.model.architecture.input == INPUT_PIXELS)
        return predict_images(words, err);
    if (words->count > 1)
        return fail(err, ERR_INPUT, "%s reads text, not image files; give it with --text, or a table with --input",
                    typed);
    return predict_texts(typed, exit_code, err);
}

int predict_main(int argc, char **argv) {
    text_list words =
        options_command_values(argc, argv, "MODEL_OR_RUN [IMAGE...]",
                               "Gives a classifier's answer for a text, for each record of a file, or for each image.",
                               options, &settings, &spelled);
    error err;
    int exit_code = 0;
    const bool ok = predict(&words, &exit_code, &err);
    text_queue_free(&queue);
    text_list_free(&words);
    return ok ? exit_code : error_print("gradpipe predict", &err);
}
