#include "ctl.h"

#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/options.h"
#include "formats/run/run_folder.h"
#include "supervisor/run/status.h"
#include "wire/lifeline.h"

static const struct {
    const char *word, *type, *done;
    size_t operands;
} actions[] = {{"save", "save", "saved", 0},    {"eval", "evaluate", "evaluated", 0},
               {"pause", "pause", "paused", 0}, {"continue", "continue", "continuing", 0},
               {"stop", "stop", "stopped", 0},  {"finish", "finish_run", "finished", 0},
               {"swap", "swap", "swapped", 2},  {"add", "add", "added", 2}};

static bool find_action(const text_list *words, size_t *found, error *err) {
    nearest_name nearest = {.wanted = words->items[1]};
    for (*found = 0; *found < COUNT(actions); ++*found) {
        nearest_offer(&nearest, actions[*found].word);
        if (text_equal(words->items[1], actions[*found].word))
            return words->count == 2 + actions[*found].operands ||
                   fail(err, ERR_INPUT, "%s takes %s", words->items[1],
                        !actions[*found].operands            ? "nothing more"
                        : text_equal(words->items[1], "add") ? "a name and a logger's command, as one quoted word"
                                                             : "a stage and its new command, as one quoted word");
    }
    return nearest.best ? fail(err, ERR_INPUT, "unknown action %s; did you mean %s?", words->items[1], nearest.best)
                        : fail(err, ERR_INPUT, "unknown action %s; `gradpipe ctl --help` lists them", words->items[1]);
}

static bool try_to_connect(const char *folder, int descriptor) {
    json_t *status = status_read(folder);
    const char *path = json_get_text(status, "control");
    struct sockaddr_un address = {AF_UNIX, ""};
    if (path && strlen(path) < sizeof address.sun_path)
        memcpy(address.sun_path, path, strlen(path));
    json_decref(status);
    return *address.sun_path && connect(descriptor, (struct sockaddr *)&address, sizeof address) == 0;
}

/* A supervisor that has only just taken the folder has yet to say where it listens. */
static bool connect_to_run(const char *folder, lifeline *line, error *err) {
    *line = (lifeline){.descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)};
    for (const double deadline = clock_seconds() + 3; run_folder_is_held(folder); usleep(20000)) {
        if (try_to_connect(folder, line->descriptor))
            return true;
        if (clock_seconds() > deadline)
            return fail(err, ERR_SYSTEM, "cannot reach the supervisor of %s; only its user, on its host, can", folder);
    }
    return run_folder_require(folder, err) && fail(err, ERR_INPUT, "%s is not running", folder);
}

static bool ask(const char *folder, json_t *request, json_t **answer, error *err) {
    lifeline line;
    bool ok = connect_to_run(folder, &line, err);
    if (ok)
        lifeline_send(&line, request);
    while (ok && (ok = lifeline_receive(&line, answer, err)) && !*answer) {
        ok = !line.closed || fail(err, ERR_SYSTEM, "the supervisor of %s went away before it answered", folder);
        poll(&(struct pollfd){line.descriptor, line.unsent.count ? POLLIN | POLLOUT : POLLIN, 0}, 1, -1);
        lifeline_flush(&line);
    }
    lifeline_close(&line);
    /* After the run's end, the same command must be able to resume at once. */
    for (int tries = 0; json_object_get(*answer, "finished") && run_folder_is_held(folder) && tries < 1000; tries++)
        usleep(2000);
    const char *cause = json_get_text(*answer, "cause");
    return ok && (!cause ||
                  fail(err, json_get_integer(*answer, "code", 0) == ERR_INPUT ? ERR_INPUT : ERR_SYSTEM, "%s", cause));
}

static void print_answer(const char *done, const json_t *answer) {
    buffer line = {0};
    buffer_print(&line, "%s at step %" PRId64, json_get_flag(answer, "finished") ? "finished" : done,
                 message_step(answer));
    if (json_object_get(answer, "loss"))
        buffer_print(&line, ": validation loss %.4f", json_get_figure(answer, "loss"));
    if (json_is_false(json_object_get(answer, "in_place")))
        buffer_print(&line, "; all stages started again from its checkpoint");
    size_t index;
    const json_t *key;
    json_array_foreach (json_object_get(answer, "dropped"), index, key)
        buffer_print(&line, "%s%s", index ? ", " : "; the new stage has no use for ", json_string_value(key));
    text_print_line(stdout, "%s", line.items);
    free(line.items);
}

int ctl_main(int argc, char **argv) {
    text_list words = options_command(argc, argv, "RUN ACTION [ARGUMENT]...",
                                      "Steers a live run, and returns when that is done. ACTION is one of:\n"
                                      "  save, eval            saves a checkpoint; validates\n"
                                      "  pause, continue       holds the run between two steps; lets it go on\n"
                                      "  stop                  saves and exits; the same command resumes the run\n"
                                      "  finish                ends the run as finished, with final/\n"
                                      "  swap STAGE COMMAND    replaces a stage's program\n"
                                      "  add NAME COMMAND      adds a logger\n"
                                      "COMMAND runs in the folder where the run was started.",
                                      NULL, NULL);
    size_t action;
    json_t *request = NULL, *answer = NULL;
    error err;
    bool ok = find_action(&words, &action, &err);
    if (ok)
        request = message_new(actions[action].type, 0,
                              actions[action].operands ? json_build("{so so}", "stage", json_text(words.items[2]),
                                                                    "command", json_text(words.items[3]))
                                                       : NULL);
    ok = ok && ask(status_nearest_home(path_expand(words.items[0]).text).text, request, &answer, &err);
    if (ok)
        print_answer(actions[action].done, answer);
    json_decref(request);
    json_decref(answer);
    text_list_free(&words);
    return ok ? 0 : error_print("gradpipe ctl", &err);
}
