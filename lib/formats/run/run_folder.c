#include "formats/run/run_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "formats/run/own_folder.h"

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

static bool has_been_used(const char *folder) {
    json_t *status;
    buffer manifest = {0};
    const bool used = (json_read_file(path_join(folder, RUN_STATUS).text, &status, &(error){0}) &&
                       json_object_get(status, "stages")) ||
                      (path_exists(path_join(folder, "lock").text) &&
                       file_read(path_join(folder, RUN_MANIFEST).text, &manifest, &(error){0}) &&
                       text_starts(manifest.items, RUN_MANIFEST_HEADING));
    json_decref(status);
    free(manifest.items);
    return used;
}

/* A folder that no run has used must hold nothing that one would overwrite or hide. */
static bool check_unclaimed(const char *folder, error *err) {
    static const char *const names[] = {RUN_MANIFEST, RUN_STATUS,          RUN_METRICS,
                                        RUN_PINS,     "model.safetensors", "model.safetensors.index.json"};
    struct stat info; /* a power cut may leave a status empty */
    for (size_t i = 0; i < COUNT(names); i++)
        if (stat(path_join(folder, names[i]).text, &info) == 0 && info.st_size > 0)
            return has_been_used(folder) ||
                   fail(err, ERR_INPUT, "%s holds a %s that no run wrote; choose another run.dir", folder, names[i]);
    return true;
}

bool run_folder_lock(const char *folder, error *err) {
    file_path path = path_join(folder, "lock");
    if (!check_unclaimed(folder, err))
        return false;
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

figure run_folder_mark(const char *folder) {
    struct stat info = {0};
    stat(folder, &info);
    return hash_hex(hash_number(info.st_ino, info.st_uid == getuid() ? getuid() : UINT64_MAX));
}

file_path run_host_folder(const char *folder, int64_t rank) {
    return rank ? path_format("%s/" RUN_HOSTS "/%" PRId64, folder, rank) : path_format("%s", folder);
}

file_path run_checkpoint_path(const char *folder, int64_t step) {
    return path_format("%s/" RUN_CHECKPOINTS "/step-%06" PRId64, folder, step);
}

/* A draft moves by renaming, so it lies outside checkpoints/ only while that is on the same file system. */
file_path run_draft_path(const char *folder, int64_t step) {
    file_path checkpoints = path_join(folder, RUN_CHECKPOINTS);
    struct stat outer, inner;
    bool apart = stat(folder, &outer) == 0 && stat(checkpoints.text, &inner) == 0 && outer.st_dev != inner.st_dev;
    return path_format("%s/.step-%06" PRId64 ".draft", apart ? checkpoints.text : folder, step);
}

/* `.NAME.draft` is that of `home`/NAME. */
static bool discard_drafts(const char *folder, const char *names_pattern, const char *home, error *err) {
    const file_path pattern = path_format(".%s.draft?(.old)", names_pattern);
    text_list names = {0};
    bool ok = true;
    folder_list(folder, &names, &(error){0});
    EACH (name, &names) {
        const int length = (int)strcspn(*name + 1, ".");
        if (ok && fnmatch(pattern.text, *name, FNM_EXTMATCH) == 0)
            ok = own_folder_discard(path_format("%s/.%.*s.draft", folder, length, *name + 1).text,
                                    path_format("%s/%.*s", home, length, *name + 1).text, err);
    }
    text_list_free(&names);
    return ok;
}

bool run_sweep_drafts(const char *folder, error *err) {
    const file_path checkpoints = path_join(folder, RUN_CHECKPOINTS);
    return discard_drafts(folder, "@(" RUN_FINAL "|" RUN_BEST ")", folder, err) &&
           discard_drafts(folder, "step-+([0-9])", checkpoints.text, err) &&
           discard_drafts(checkpoints.text, "step-+([0-9])", checkpoints.text, err);
}

void run_sweep_own_files(const char *folder) {
    const char *pattern = "@(" RUN_MANIFEST "|" RUN_STATUS "|" RUN_PINS "|" RUN_LOCAL "|" RUN_SWAPS "|" RUN_METRICS
                          "|" RUN_BOOKMARKS ").+([0-9]).tmp";
    text_list names = {0};
    folder_list(folder, &names, &(error){0});
    EACH (name, &names)
        if (fnmatch(pattern, *name, FNM_EXTMATCH) == 0)
            unlink(path_join(folder, *name).text);
    text_list_free(&names);
}

bool run_keep_file(const char *folder, const char *name, error *err) {
    const file_path path = path_join(folder, name);
    file_path moved;
    if (!own_folder_set_aside(path.text, path_join(folder, RUN_KEPT).text, &moved, err))
        return false;
    text_print_line(stderr, "gradpipe: %s is not as gradpipe wrote it, so it is now %s", path.text, moved.text);
    return true;
}

bool run_keep_users_files(const char *folder, error *err) {
    static const struct {
        const char *name, *field; /* which gradpipe's has */
    } files[] = {{RUN_LOCAL, "keys"}, {RUN_PEERS, "endpoints"}, {RUN_LEADER, "instance"}, {RUN_BOOKMARKS, "bookmarks"}};
    for (size_t i = 0; i < COUNT(files); i++) {
        json_t *content;
        const bool is_read = json_read_file(path_join(folder, files[i].name).text, &content, err);
        const bool is_users = is_read ? !json_object_get(content, files[i].field) : err->system_cause == 0;
        json_decref(content);
        if (is_users && !run_keep_file(folder, files[i].name, err))
            return false;
    }
    return true;
}

static bool is_pinned(json_t *pins, const char *entry) {
    const char *name;
    json_t *value;
    json_object_foreach (pins, name, value)
        if (json_is_string(value) && text_starts(json_string_value(value), path_format(RUN_ORIGIN "/%s/", entry).text))
            return true;
    return false;
}

void run_sweep_origins(const char *folder) {
    const file_path origins = path_join(folder, RUN_ORIGIN), pins_path = path_join(folder, RUN_PINS);
    json_t *pins = NULL;
    error ignored;
    if (path_exists(pins_path.text) && !json_read_file(pins_path.text, &pins, &ignored))
        return;
    text_list names = {0};
    folder_list(origins.text, &names, &ignored);
    EACH (name, &names) {
        const char *dash = strrchr(*name, '-');
        const bool is_ours = dash && strspn(dash + 1, "0123456789abcdef") == 16 && (**name == '.' || !dash[17]);
        if (is_ours && !is_pinned(pins, *name)) {
            folder_remove(path_join(origins.text, *name).text);
            rmdir(origins.text);
        }
    }
    text_list_free(&names);
    json_decref(pins);
}

static int compare_steps(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

bool run_list_checkpoints(const char *folder, step_list *steps, error *err) {
    *steps = (step_list){0};
    text_list names = {0};
    if (!folder_list(path_join(folder, RUN_CHECKPOINTS).text, &names, err))
        return err->system_cause == ENOENT || err->system_cause == ENOTDIR;
    EACH (name, &names) {
        int64_t step = text_starts(*name, "step-") ? strtoll(*name + strlen("step-"), NULL, 10) : -1;
        if (step >= 0 && text_equal(*name, path_name(run_checkpoint_path("", step).text)))
            PUSH(steps, step);
    }
    text_list_free(&names);
    if (steps->count)
        qsort(steps->items, steps->count, sizeof *steps->items, compare_steps);
    return true;
}

step_list run_checkpoint_steps(const char *folder) {
    step_list steps;
    run_list_checkpoints(folder, &steps, &(error){0});
    return steps;
}

json_t *run_final_stamp(const char *folder) {
    json_t *stamp;
    error ignored;
    return json_read_file(path_join(folder, RUN_FINAL "/" FINAL_STAMP).text, &stamp, &ignored) ? stamp : NULL;
}

int64_t run_final_step(const char *folder, int64_t fallback) {
    json_t *stamp = run_final_stamp(folder);
    const int64_t step = json_get_integer(stamp, "step", fallback);
    json_decref(stamp);
    return step;
}

json_t *run_best_stamp(const char *folder) {
    json_t *stamp;
    if (!json_read_file(path_join(folder, RUN_BEST "/" FINAL_STAMP).text, &stamp, &(error){0}))
        return NULL;
    if (json_is_number(json_object_get(stamp, "valid_loss")))
        return stamp;
    json_decref(stamp);
    return NULL;
}

json_t *run_pins(const char *folder) {
    json_t *pins;
    error ignored;
    return json_read_file(path_join(folder, RUN_PINS).text, &pins, &ignored) ? pins : json_object();
}

file_path run_stamped_value(const char *value) {
    return *value == '/' ? path_format(STAMPED_PATH "%s", hash_hex(hash_text(0, value)).text)
                         : path_format("%s", value);
}
