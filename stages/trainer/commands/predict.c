#include "predict.h"

#include "session.h"
#include "stdin_lines.h"

enum { USUAL_TEXT_TOKENS = 2048 };

typedef struct {
    const char *text, *prompt;
    int64_t most_tokens, top;
    bool json;
    session_settings session;
} predict_settings;

#define AT(field) OPTION_AT(predict_settings, field)
static const option options[] = {
    {"text", AT(text), .help = "The text to classify. Without it, each line of standard input is one."},
    {"prompt", AT(prompt), .help = "The same as --text."},
    {"seq-len", AT(most_tokens), .min = 1, .max = 1 << 24,
     .help =
         "A longer text is cut, as is one over the model's limit. Unless set, it is the length that the classifier was "
         "trained at."},
    {"top", AT(top), .fallback = "1", .min = 1,
     .help = "How many labels to print, the likeliest first. --json has them all."},
    {"json", AT(json), .fallback = "false",
     .help = "Print a JSON line for each text or image: label, and probabilities and logits by class."},
    SESSION_OPTIONS(predict_settings),
    {0},
};

static predict_settings settings;
static inference_session session;

static const char *class_name(size_t id) {
    return json_string_value(json_array_get(session.model.tuning.classes, id));
}

static int likeliest_first(const void *a, const void *b, void *context) {
    const float *logits = context;
    const int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    if (isnan(logits[x]) || isnan(logits[y]))
        return isnan(logits[x]) == isnan(logits[y]) ? (x > y) - (x < y) : isnan(logits[x]) ? 1 : -1;
    return softmax_precedes(logits[y], y, logits[x], x) - softmax_precedes(logits[x], x, logits[y], y);
}

static bool flush_answer(error *err) {
    return fflush(stdout) == 0 || fail_errno(err, ERR_SYSTEM, "writing standard output");
}

static void print_json(const char *file, const float *logits, size_t best, double sum) {
    json_t *answer = json_build("{so* ss s{} s{}}", "file", file ? json_text(file) : NULL, "label", class_name(best),
                                "probabilities", "logits");
    json_t *probabilities = json_object_get(answer, "probabilities");
    for (size_t id = 0; id < json_array_size(session.model.tuning.classes); id++) {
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
    const int64_t classes = model_outputs(session.model.model);
    int64_t *ranked = NEW_ARRAY(int64_t, classes);
    for (int64_t id = 0; id < classes; id++)
        ranked[id] = id;
    qsort_r(ranked, (size_t)classes, sizeof *ranked, likeliest_first, (void *)logits);
    const size_t best = (size_t)ranked[0];
    double sum = 0;
    for (int64_t id = 0; id < classes; id++)
        sum += exp((double)logits[id] - logits[best]);
    if (settings.json)
        print_json(file, logits, best, sum);
    for (int64_t place = 0; !settings.json && place < MIN(settings.top, classes); place++)
        text_print_line(stdout, "%s%s%s  %.4f", file ? file : "", file ? ": " : "", class_name((size_t)ranked[place]),
                        exp((double)logits[ranked[place]] - logits[best]) / sum);
    free(ranked);
    return flush_answer(err);
}

static bool answer_image(const char *path, error *err) {
    const image_framing *framing = &session.model.framing;
    uint8_t *pixels = NEW_ARRAY(uint8_t, framing->size * framing->size * PIXEL_CHANNELS);
    const bool ok = image_load(path_expand(path).text, framing, pixels, err) &&
                    print_answer(path, inference_image_logits(&session.model, pixels), err);
    free(pixels);
    return ok;
}

/* Cuts the text between the ids that the tokenizer puts around it, and takes off the padding, which transformers does
 * not read. Behind a learned prompt, peft reads the last position whatever it holds. */
static void fit_text(token_list *ids) {
    const token_list *closing = tokenizer_closing_ids(session.tokenizer);
    const size_t most = (size_t)settings.most_tokens, opening = tokenizer_begin_id(session.tokenizer) >= 0,
                 kept = most > closing->count ? most - closing->count : most;
    if (ids->count > kept &&
        text_equal(json_string_value(tokenizer_setting(session.tokenizer, "truncation_side")), "left"))
        memmove(ids->items + opening, ids->items + ids->count - (kept - opening),
                (kept - opening) * sizeof *ids->items);
    ids->count = MIN(ids->count, kept);
    EACH (id, closing)
        if (ids->count < most)
            PUSH(ids, *id);
    const int64_t pad_id = adapter_prompt_rows(&session.model.tuning.adapter) || session.model.architecture.is_encoder
                               ? -1
                               : json_get_integer(session.model.architecture.json, "pad_token_id", -1);
    while (ids->count > 1 && ids->items[ids->count - 1] == pad_id)
        ids->count--;
}

static bool answer_text(const char *text, size_t size, error *err) {
    token_list ids = {0};
    bool ok =
        session_encode(&session, text, size, &ids, err) && (ids.count > 0 || fail(err, ERR_INPUT, "the text is empty"));
    if (ok)
        fit_text(&ids);
    ok = ok && session_check_ids(&session, &ids, err) && inference_make_room(&session.model, (int64_t)ids.count, err) &&
         print_answer(NULL, inference_logits(&session.model, ids.items, (int64_t)ids.count, 0), err);
    free(ids.items);
    return ok;
}

/* An empty line gets as many lines as any other, so that the answers stay beside their texts. */
static bool answer_line(const char *text, size_t size, error *err) {
    if (size && session.model.architecture.input == INPUT_PIXELS)
        return answer_image(path_format("%.*s", (int)MIN(size, PATH_MAX), text).text, err);
    if (size)
        return answer_text(text, size, err);
    for (int64_t line = 0; line < (settings.json ? 1 : MIN(settings.top, model_outputs(session.model.model))); line++)
        puts(settings.json ? "{\"label\":null,\"probabilities\":null,\"logits\":null}" : "");
    return flush_answer(err);
}

static bool answer_lines(error *err) {
    return stdin_each_line(answer_line, &(int64_t){0}, err);
}

/* The run's seq_len, which an export has as its tokenizer's model_max_length; else no limit. */
static int64_t trained_length(void) {
    const model_source *source = &session.model.source;
    const char *folder = *source->adapter_folder.text ? source->adapter_folder.text : source->base.folder.text;
    json_t *saved = model_folder_record(folder);
    const char *of_run = json_get_text(json_object_get(saved, "identity"), "loader.seq_len");
    const int64_t length = of_run ? strtoll(of_run, NULL, 10)
                                  : json_integer_value(tokenizer_setting(session.tokenizer, "model_max_length"));
    json_decref(saved);
    return length > 0 ? length : INT64_MAX;
}

/* Without files, each line of standard input names one. */
static bool predict_images(const text_list *words, error *err) {
    if (settings.text || settings.prompt)
        return fail(err, ERR_INPUT, "%s reads images, not text; name their files", words->items[0]);
    bool ok = session_load(&session, &settings.session, 1, false, err);
    for (size_t i = 1; i < words->count; i++)
        ok = ok && answer_image(words->items[i], err);
    return ok && (words->count > 1 || answer_lines(err));
}

static bool predict(const text_list *words, error *err) {
    const char *typed = words->items[0];
    if (settings.text && settings.prompt)
        return fail(err, ERR_INPUT, "--text and --prompt are the same thing; give one");
    const char *given = settings.text      ? "--text"
                        : settings.prompt  ? "--prompt"
                        : words->count > 1 ? "the image files"
                                           : NULL;
    if ((given && !stdin_refuse_file(given, err)) || !session_open(&session, typed, &settings.session, err))
        return false;
    if (!session.model.tuning.classes)
        return fail(err, ERR_INPUT, "%s has no classification head%s", typed,
                    session.model.architecture.input == INPUT_PIXELS ? "" : "; `gradpipe generate` continues a text");
    if (session.model.architecture.input == INPUT_PIXELS)
        return predict_images(words, err);
    if (words->count > 1)
        return fail(err, ERR_INPUT, "%s reads text, not image files; give it with --text", typed);
    if (settings.most_tokens == OPTION_UNSET)
        settings.most_tokens = trained_length();
    settings.most_tokens = MIN(settings.most_tokens, inference_context(&session.model));
    const char *text = settings.text ? settings.text : settings.prompt;
    return session_load(&session, &settings.session, MIN(settings.most_tokens, USUAL_TEXT_TOKENS), false, err) &&
           (text ? answer_text(text, strlen(text), err) : answer_lines(err));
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
