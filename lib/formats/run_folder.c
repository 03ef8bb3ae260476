#include "formats/run_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <unistd.h>

#include "formats/checkpoint.h"

bool run_folder_is(const char *folder) {
    return path_exists(path_join(folder, RUN_STATUS).text) ||
           (path_exists(path_join(folder, RUN_MANIFEST).text) && path_exists(path_join(folder, RUN_METRICS).text));
}

bool run_folder_require(const char *folder, error *err) {
    if (!path_exists(folder))
        return fail_errno(err, ERR_INPUT, "%s", folder);
    return run_folder_is(folder) || fail(err, ERR_INPUT, "%s is not a run folder: it has no " RUN_STATUS, folder);
}

/* A POSIX record lock names its holder, is not inherited, and works over NFS. */
static bool find_holder(int descriptor, pid_t *holder) {
    struct flock lock = {.l_type = F_WRLCK};
    bool held = fcntl(descriptor, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    *holder = lock.l_pid;
    return held;
}

bool run_folder_lock(const char *folder, error *err) {
    file_path path = path_join(folder, "lock");
    int descriptor = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return fail_errno(err, ERR_INPUT, "%s", path.text);
    if (fcntl(descriptor, F_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0)
        return true;
    error_set_errno(err, ERR_SYSTEM, "locking %s", path.text);
    pid_t holder;
    if (find_holder(descriptor, &holder))
        error_set(err, ERR_INPUT, "%s is in use by another run (process %d); stop that, or choose another run.dir",
                  folder, (int)holder);
    close(descriptor);
    return false;
}

bool run_folder_is_held(const char *folder) {
    int descriptor = open(path_join(folder, "lock").text, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    pid_t holder;
    bool held = find_holder(descriptor, &holder);
    close(descriptor);
    return held;
}

file_path run_checkpoint_path(const char *folder, int64_t step) {
    return path_format("%s/" RUN_CHECKPOINTS "/step-%06" PRId64, folder, step);
}

static int compare_steps(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

step_list run_checkpoint_steps(const char *folder) {
    step_list steps = {0};
    text_list names = {0};
    error ignored;
    folder_list(path_join(folder, RUN_CHECKPOINTS).text, &names, &ignored);
    EACH (name, &names) {
        int64_t step = text_starts(*name, "step-") ? strtoll(*name + strlen("step-"), NULL, 10) : -1;
        if (step >= 0 && text_equal(*name, path_name(run_checkpoint_path("", step).text)))
            PUSH(&steps, step);
    }
    text_list_free(&names);
    if (steps.count)
        qsort(steps.items, steps.count, sizeof *steps.items, compare_steps);
    return steps;
}

int64_t run_best_step(const char *folder) {
    int64_t best = -1;
    double least = INFINITY;
    step_list steps = run_checkpoint_steps(folder);
    EACH (step, &steps) {
        json_t *index;
        error ignored;
        if (checkpoint_read_index(run_checkpoint_path(folder, *step).text, &index, &ignored) &&
            json_get_figure(index, "valid_loss") < least) {
            least = json_get_figure(index, "valid_loss");
            best = *step;
        }
        json_decref(index);
    }
    free(steps.items);
    return best;
}

json_t *run_final_stamp(const char *folder) {
    json_t *stamp;
    error ignored;
    return json_read_file(path_join(folder, RUN_FINAL "/" FINAL_STAMP).text, &stamp, &ignored) ? stamp : NULL;
}
