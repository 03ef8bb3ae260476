#include "predict.h"

#include "asking.h"

typedef struct {
    const char *text, *prompt;
    int64_t most_tokens, top;
    bool json;
    asking_settings asking;
} predict_settings;

#define AT(field) OPTION_AT(predict_settings, field)
static const option options[] = {
    {"text", AT(text), .help = "The text to classify. Without it, each line of standard input is one."},
    {"prompt", AT(prompt), .help = "The same as --text."},
    {"seq-len", AT(most_tokens), .fallback = "2048", .min = 1, .max = 1 << 24,
     .help = "A longer text loses its end, as does one over the model's limit."},
    {"top", AT(top), .fallback = "1", .min = 1,
     .help = "How many labels to print, the likeliest first. --json has them all."},
    {"json", AT(json), .fallback = "false",
     .help = "Print a JSON line for each text or image: label, and probabilities and logits by class."},
    ASKING_OPTIONS(predict_settings),
    {0},
};

static predict_settings settings;
static asking asked;

static const char *class_name(size_t id) {
    return json_string_value(json_array_get(asked.model.config.classes, id));
}

/* The likeliest class that comes after `last`, which is -1 for none. */
static size_t next_likeliest(const float *logits, int64_t last) {
    int64_t best = -1;
    for (int64_t id = 0; id < model_outputs(&asked.model.config); id++)
        if ((last < 0 || class_precedes(logits[last], last, logits[id], id)) && (best < 0 || logits[id] > logits[best]))
            best = id;
    return (size_t)MAX(best, 0);
}

static void print_json(const char *file, const float *logits, size_t best, double sum) {
    json_t *answer = json_build("{so* ss s{} s{}}", "file", file ? json_text(file) : NULL, "label", class_name(best),
                                "probabilities", "logits");
    json_t *probabilities = json_object_get(answer, "probabilities");
    for (size_t id = 0; id < json_array_size(asked.model.config.classes); id++) {
        /* ImageNet has two classes called crane. */
        char *key = json_object_get(probabilities, class_name(id)) ? text_format("%s (%zu)", class_name(id), id)
                                                                   : text_copy(class_name(id));
        json_object_set_new(probabilities, key, json_figure(exp((double)logits[id] - logits[best]) / sum));
        json_object_set_new(json_object_get(answer, "logits"), key, json_figure(logits[id]));
        free(key);
    }
    json_print(answer);
    json_decref(answer);
}

/* `file` is NULL for a text. */
static bool print_answer(const char *file, const float *logits, error *err) {
    const int64_t classes = model_outputs(&asked.model.config);
    const size_t best = next_likeliest(logits, -1);
    double sum = 0;
    for (int64_t id = 0; id < classes; id++)
        sum += exp((double)logits[id] - logits[best]);
    if (settings.json)
        print_json(file, logits, best, sum);
    size_t id = best;
    for (int64_t shown = 0; !settings.json && shown < MIN(settings.top, classes);
         shown++, id = next_likeliest(logits, (int64_t)id))
        text_print_line(stdout, "%s%s%s  %.4f", file ? file : "", file ? ": " : "", class_name(id),
                        exp((double)logits[id] - logits[best]) / sum);
    return fflush(stdout) == 0 || fail_errno(err, ERR_SYSTEM, "writing standard output");
}

static bool answer_image(const char *path, error *err) {
    const image_framing *framing = &asked.model.framing;
    uint8_t *pixels = NEW_ARRAY(uint8_t, framing->size * framing->size * PIXEL_CHANNELS);
    const bool ok = image_load(path_expand(path).text, framing, pixels, err) &&
                    print_answer(path, inference_image_logits(&asked.model, pixels), err);
    free(pixels);
    return ok;
}

static bool answer(const char *text, size_t size, error *err) {
    if (asked.model.config.images)
        return answer_image(path_format("%.*s", (int)MIN(size, PATH_MAX), text).text, err);
    token_list ids = {0};
    bool ok =
        asking_encode(&asked, text, size, &ids, err) && (ids.count > 0 || fail(err, ERR_INPUT, "the text is empty"));
    ok = ok &&
         print_answer(NULL, inference_logits(&asked.model, ids.items, MIN((int64_t)ids.count, settings.most_tokens), 0),
                      err);
    free(ids.items);
    return ok;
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

/* Without files, each line of standard input names one. */
static bool predict_images(const text_list *words, error *err) {
    if (settings.text || settings.prompt)
        return fail(err, ERR_INPUT, "%s reads images, not text; name their files", words->items[0]);
    bool ok = asking_load(&asked, &settings.asking, 1, false, err);
    for (size_t i = 1; i < words->count; i++)
        ok = ok && answer_image(words->items[i], err);
    return ok && (words->count > 1 || answer_lines(err));
}

static bool predict(const text_list *words, error *err) {
    const char *typed = words->items[0];
    if (settings.text && settings.prompt)
        return fail(err, ERR_INPUT, "--text and --prompt are the same thing; give one");
    if (!asking_open(&asked, typed, &settings.asking, err))
        return false;
    if (!asked.model.config.classes)
        return fail(err, ERR_INPUT, "%s has no classification head%s", typed,
                    asked.model.config.images ? "" : "; `gradpipe generate` continues a text");
    if (asked.model.config.images)
        return predict_images(words, err);
    if (words->count > 1)
        return fail(err, ERR_INPUT, "%s reads text, not image files; give it with --text", typed);
    settings.most_tokens = MIN(settings.most_tokens, inference_context(&asked.model));
    const char *text = settings.text ? settings.text : settings.prompt;
    return asking_load(&asked, &settings.asking, settings.most_tokens, false, err) &&
           (text ? answer(text, strlen(text), err) : answer_lines(err));
}

int predict_main(int argc, char **argv) {
    text_list words = options_command(
        argc, argv, "MODEL_OR_RUN [IMAGE...]",
        "Prints a classifier's likeliest label for a text or for each image, and its probability.", options, &settings);
    error err;
    bool ok = predict(&words, &err);
    text_list_free(&words);
    return ok ? 0 : error_print("gradpipe predict", &err);
}
