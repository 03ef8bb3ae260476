#include "file_answers.h"

#include <signal.h>
#include <sys/wait.h>

#include "base/system/subprocess.h"
#include "wire/annotation.h"

typedef struct {
    const answer_rules *rules;
    json_t *list;
} gathered_answers;

static void gather(const float *logits, void *context) {
    gathered_answers *answers = context;
    json_array_append_new(answers->list, answer_values(answers->rules, logits));
}

static text_slice text_in(const json_t *request, const char *key) {
    const json_t *text = json_object_get(request, key);
    return (text_slice){json_string_value(text), json_string_length(text)};
}

static bool queue_request(text_queue *queue, const json_t *request, error *err) {
    if (json_is_null(request)) {
        text_queue_add_blank(queue);
        return true;
    }
    const json_t *ids = json_object_get(request, "ids");
    return ids ? text_queue_add_ids(queue, ids, json_object_get(request, "types"), err)
               : text_queue_add(queue, text_in(request, "text"), text_in(request, "pair"), err);
}

/* The reply; or NULL if the model cannot be loaded, or cannot read such text. */
static json_t *answer_list(text_queue *queue, const answer_rules *rules, const json_t *requests, error *err) {
    gathered_answers answers = {rules, json_array()};
    queue->take = gather;
    queue->context = &answers;
    size_t index = 0;
    while (index < json_array_size(requests) && queue_request(queue, json_array_get(requests, index), err))
        index++;
    const bool answers_all = index == json_array_size(requests) && text_queue_check(queue, err);
    if (answers_all)
        text_queue_flush(queue);
    queue->context = NULL;
    if (answers_all)
        return answers.list;
    json_decref(answers.list);
    return queue->has_failed ? NULL : json_build("{sI so}", "index", (int64_t)index, "cause", json_text(err->text));
}

bool answer_file(text_queue *queue, const answer_rules *rules, const char *input, const char *out, json_t *options,
                 int *exit_code, error *err) {
    subprocess loader;
    const file_path read = path_expand(input), written = path_expand(out ? out : "-");
    if (!subprocess_start(&loader, SUBPROCESS_ANSWERS,
                          (const char *[]){"gradpipe-loader", "annotate", read.text, written.text, NULL}, err)) {
        json_decref(options);
        return false;
    }
    FILE *socket = fdopen(loader.channel, "r");
    CHECK(socket);
    json_t *message = options, *requests;
    while (message && annotation_send(socket, message) && (requests = annotation_receive(socket))) {
        message = answer_list(queue, rules, requests, err);
        json_decref(requests);
    }
    fclose(socket);
    const int status = subprocess_wait(&loader);
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGPIPE) /* as after `| head`, which needs no word */
        raise(SIGPIPE);
    return !queue->has_failed && subprocess_check_reader(status, input, exit_code, err);
}
