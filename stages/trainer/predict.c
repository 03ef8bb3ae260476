#include "predict.h"

#include "asking.h"

typedef struct {
    const char *text, *prompt;
    int64_t most_tokens;
    bool json;
    asking_settings asking;
} predict_settings;

#define AT(field) OPTION_AT(predict_settings, field)
static const option options[] = {
    {"text", AT(text), .help = "The text to classify. Without it, each line of standard input is one."},
    {"prompt", AT(prompt), .help = "The same as --text."},
    {"seq-len", AT(most_tokens), .fallback = "2048", .min = 1, .max = 1 << 24,
     .help = "A longer text loses its end, as does one over the model's limit."},
    {"json", AT(json), .fallback = "false",
     .help = "Print a JSON line for each text: label, and probabilities and logits by class."},
    ASKING_OPTIONS(predict_settings),
    {0},
};

static predict_settings settings;
static asking asked;

static void print_answer(const float *logits) {
    const json_t *classes = asked.model.config.classes;
    size_t best = 0, id;
    json_t *name;
    double sum = 0;
    json_array_foreach (classes, id, name)
        best = logits[id] > logits[best] ? id : best;
    json_array_foreach (classes, id, name)
        sum += exp((double)logits[id] - logits[best]);
    if (!settings.json) {
        text_print_line(stdout, "%s  %.4f", json_string_value(json_array_get(classes, best)), 1 / sum);
        return;
    }
    json_t *answer = json_build("{sO s{} s{}}", "label", json_array_get(classes, best), "probabilities", "logits");
    json_array_foreach (classes, id, name) {
        json_object_set_new(json_object_get(answer, "probabilities"), json_string_value(name),
                            json_figure(exp((double)logits[id] - logits[best]) / sum));
        json_object_set_new(json_object_get(answer, "logits"), json_string_value(name), json_figure(logits[id]));
    }
    json_print(answer);
    json_decref(answer);
}

static bool answer(const char *text, size_t size, error *err) {
    token_list ids = {0};
    bool ok =
        asking_encode(&asked, text, size, &ids, err) && (ids.count > 0 || fail(err, ERR_INPUT, "the text is empty"));
    if (ok)
        print_answer(inference_logits(&asked.model, ids.items, MIN((int64_t)ids.count, settings.most_tokens), 0));
    free(ids.items);
    return ok && (fflush(stdout) == 0 || fail_errno(err, ERR_SYSTEM, "writing standard output"));
}

/* Blank lines are passed over. */
static bool answer_lines(error *err) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    char *line = NULL;
    size_t room = 0;
    bool ok = true;
    for (int64_t number = 1, size; ok && (size = getline(&line, &room, stdin)) >= 0; number++) {
        const char *text = line + (number == 1 && text_starts(line, byte_order_mark) ? strlen(byte_order_mark) : 0),
                   *end = line + size;
        while (end > text && (end[-1] == '\n' || end[-1] == '\r'))
            end--;
        ok = end == text || answer(text, (size_t)(end - text), err) || wrap(err, "line %" PRId64, number);
    }
    free(line);
    return ok;
}

static bool predict(const char *typed, error *err) {
    if (settings.text && settings.prompt)
        return fail(err, ERR_INPUT, "--text and --prompt are the same thing; give one");
    if (!asking_open(&asked, typed, &settings.asking, err))
        return false;
    if (!asked.model.config.classes)
        return fail(err, ERR_INPUT, "%s has no classification head; `gradpipe generate` continues a text", typed);
    settings.most_tokens = MIN(settings.most_tokens, inference_context(&asked.model));
    const char *text = settings.text ? settings.text : settings.prompt;
    return asking_load(&asked, &settings.asking, settings.most_tokens, false, err) &&
           (text ? answer(text, strlen(text), err) : answer_lines(err));
}

int predict_main(int argc, char **argv) {
    text_list words =
        options_command(argc, argv, "MODEL_OR_RUN",
                        "Prints a classifier's likeliest label for a text, and its probability.", options, &settings);
    error err;
    bool ok = predict(words.items[0], &err);
    text_list_free(&words);
    return ok ? 0 : error_print("gradpipe predict", &err);
}
