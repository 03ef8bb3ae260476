#include "data_files.h"

#include <sys/stat.h>

#include "base/hash.h"
#include "base/pulse.h"
#include "file_copies.h"
#include "stages/loader/cache/stamps.h"

typedef struct {
    const data_files_settings *how;
    part_list *parts; /* by split */
    ignored_files *ignored;
    path_matches named_held_out; /* by no key, but by their names */
    json_t *held_out;            /* {mark: true} */
} finder;

/* What tells files apart: device and inode, or size and hash. */
typedef struct {
    uint64_t words[2];
} file_mark;

/* A file that is read, for one of the parts. */
typedef struct {
    data_split key;
    const data_part *part;
    path_matches *source;
    size_t index;
    int64_t bytes;
    file_mark mark;
    size_t order;
    bool is_of_other_split; /* its held-out key found none of its own */
} file_use;

typedef VECTOR(file_use) use_list;

/* The mark is equal for all links to a file, and zero for a file that has not been downloaded. */
static file_mark mark_of(const char *path, int64_t *bytes) {
    struct stat info;
    if (stat(path, &info) != 0)
        info = (struct stat){0};
    *bytes = info.st_size;
    pulse();
    return (file_mark){{info.st_dev, info.st_ino}};
}

static figure mark_text(file_mark mark) {
    return hash_hex(hash_bytes(0, &mark, sizeof mark));
}

static char *path_of(const file_use *use) {
    return use->source->paths.items[use->index];
}

static bool takes_images(const finder *self) {
    return self->how->settings->objective == OBJECTIVE_IMAGE;
}

/* Among images, FOLDER/train stands for FOLDER/train-images-idx3-ubyte.gz. */
static bool match_source(const finder *self, const char *typed, path_matches *out, error *err) {
    if (takes_images(self) && !path_exists(path_expand(typed).text) && !strpbrk(typed, "*?[:")) {
        error ignored;
        const bool is_idx = paths_match(path_format("%s-images*", typed).text, out, &ignored);
        out->typed = typed;
        if (is_idx)
            return true;
        path_matches_free(out);
    }
    return paths_match(typed, out, err);
}

static bool is_training_source(const finder *self, const char *typed) {
    EACH (part, &self->parts[SPLIT_TRAIN])
        EACH (pattern, &part->patterns)
            if (text_equal(path_expand(*pattern).text, path_expand(typed).text))
                return true;
    return false;
}

/* For each path, whether it is a training file that loader.valid or loader.test reads. The caller frees it. */
static bool *find_held_out(const finder *self, data_split key, const path_matches *source) {
    bool *is_held_out = NEW_ARRAY(bool, source->paths.count);
    int64_t bytes;
    for (size_t i = 0; key == SPLIT_TRAIN && json_object_size(self->held_out) && i < source->paths.count; i++)
        is_held_out[i] =
            json_object_get(self->held_out, mark_text(mark_of(source->paths.items[i], &bytes)).text) != NULL;
    return is_held_out;
}

static bool choose_files(finder *self, data_split key, const json_t *outright, path_matches *source,
                         bool *takes_other_split, error *err) {
    const file_choice choice = {
        key,      takes_images(self), key != SPLIT_TRAIN && is_training_source(self, source->typed),
        outright, self->ignored,      &self->named_held_out.paths};
    if (!choose_data_files(&choice, source, err))
        return false;
    bool *is_held_out = find_held_out(self, key, source);
    bool ok = choose_split_files(&choice, source, is_held_out, takes_other_split, err) && paths_fetch(source, err);
    free(is_held_out);
    is_held_out = find_held_out(self, key, source); /* of the paths that are left */
    ok = ok && drop_named_copies(&choice, source, is_held_out, self->how->cache_folder, err);
    free(is_held_out);
    return ok;
}

static bool match_sources(const finder *self, data_split key, json_t *outright, error *err) {
    EACH (part, &self->parts[key])
        EACH (pattern, &part->patterns) {
            PUSH(&part->sources, (path_matches){0});
            path_matches *source = &part->sources.items[part->sources.count - 1];
            if (!match_source(self, *pattern, source, err))
                return false;
            if (source_is_outright(source))
                EACH (path, &source->paths)
                    json_object_set_new_nocheck(outright, *path, json_true());
        }
    return true;
}

static bool find_files_of(finder *self, data_split key, use_list *uses, error *err) {
    const loader_settings *settings = self->how->settings;
    if (sources_are_synthetic(&settings->sources[key]))
        return true;
    json_t *outright = json_object();
    bool ok = match_sources(self, key, outright, err);
    EACH (part, &self->parts[key])
        EACH (source, &part->sources) {
            bool takes_other_split = false;
            ok = ok && choose_files(self, key, outright, source, &takes_other_split, err);
            for (size_t i = 0; ok && i < source->paths.count; i++) {
                file_use use = {
                    key, part, source, .index = i, .order = uses->count, .is_of_other_split = takes_other_split};
                use.mark = mark_of(path_of(&use), &use.bytes);
                if (key != SPLIT_TRAIN)
                    json_object_set_new_nocheck(self->held_out, mark_text(use.mark).text, json_true());
                PUSH(uses, use);
            }
        }
    json_decref(outright);
    return ok || blame(err, split_keys[key]);
}

/* They have no part, and come after the other held-out files. Those of the hub have not been downloaded. */
static void add_named_held_out(finder *self, use_list *uses) {
    for (size_t i = 0; i < self->named_held_out.paths.count; i++) {
        file_use use = {SPLIT_TEST, .source = &self->named_held_out, .index = i, .order = uses->count};
        use.mark = mark_of(path_of(&use), &use.bytes);
        if (use.bytes)
            PUSH(uses, use);
    }
}

/* ---- Files that are reached twice ---- */

static bool have_same_sources(const data_part *a, const data_part *b) {
    bool same = a->patterns.count == b->patterns.count;
    for (size_t i = 0; same && i < a->patterns.count; i++)
        same = text_equal(a->patterns.items[i], b->patterns.items[i]);
    return same;
}

static bool drop_held_out(const finder *self, const file_use *use, const file_use *held, error *err) {
    const char *path = path_of(use), *key = split_keys[held->key];
    const file_path reason =
        held->part ? path_format("is held out by loader.%s", key) : path_format("is held out by its name");
    const file_path cause = text_equal(path, path_of(held))
                                ? path_format("it %s", reason.text)
                                : path_format("it is the same as %s, which %s", path_of(held), reason.text);
    if (use->source->form == PATTERN_FILE)
        return fail_key(err, "data", "%s cannot be trained on, since %s", path, cause.text);
    source_ignore(use->source, use->index, self->ignored->notable, cause.text);
    return true;
}

/* `use` has the same bytes as `first`. Held-out files come before those for training. */
static bool settle_repeat(const finder *self, const file_use *use, const file_use *first, bool is_copy, error *err) {
    const bool cuts_split = use->key == SPLIT_TRAIN && self->how->settings->split.count;
    if (use->key == SPLIT_TRAIN && first->key != SPLIT_TRAIN)
        return (use->part->is_never_drawn && first->part && !cuts_split) || drop_held_out(self, use, first, err);
    if (!use->part)
        return true;
    if (use->key != first->key && (use->is_of_other_split || first->is_of_other_split))
        return refuse_shared_split(first->is_of_other_split ? first->key : use->key, path_of(use), err);
    if (use->part != first->part)
        return !cuts_split || have_same_sources(use->part, first->part) ||
               fail_key(err, "split", "would hold out records of %s that another task or source trains on, as %s",
                        path_of(first), path_of(use));
    /* Writing a source twice, copying a file and linking an image are ways to weigh it twice. A split would put its
     * records on both sides all the same. */
    const bool is_meant = is_copy || (takes_images(self) && !text_equal(path_of(use), path_of(first))) ||
                          (use->source != first->source && text_equal(use->source->typed, first->source->typed));
    if (cuts_split || !is_meant)
        source_ignore(use->source, use->index, self->ignored->notable,
                      path_format("it is the same as %s, which is read", path_of(first)).text);
    return true;
}

static int compare_uses(const void *a, const void *b) {
    const file_use *x = a, *y = b;
    const int by_mark = memcmp(&x->mark, &y->mark, sizeof x->mark);
    const int by_key = (x->key == SPLIT_TRAIN) - (y->key == SPLIT_TRAIN);
    return by_mark ? by_mark : by_key ? by_key : (x->order > y->order) - (x->order < y->order);
}

static bool settle_repeats(const finder *self, use_list *uses, bool are_copies, error *err) {
    if (uses->count)
        qsort(uses->items, uses->count, sizeof *uses->items, compare_uses);
    for (size_t i = 1, first = 0; i < uses->count; i++) {
        if (memcmp(&uses->items[i].mark, &uses->items[first].mark, sizeof(file_mark)) != 0)
            first = i;
        else if (!settle_repeat(self, &uses->items[i], &uses->items[first], are_copies, err))
            return false;
    }
    return true;
}

/* Images, loose or in a tar, are compared one by one when they are read. */
static bool is_compared(const finder *self, const file_use *use) {
    return path_of(use) && use->bytes && (!takes_images(self) || strstr(path_name(path_of(use)), "images-idx"));
}

/* The uses that may be copies which matter. Only files of one size can be, so most are never opened here. */
static use_list find_like_sizes(const finder *self, const use_list *uses) {
    enum { HELD_OUT = 1, TRAINED = 2, TRAINED_TWICE = 4 };
    json_t *sizes = json_object();
    EACH (use, uses) {
        if (!is_compared(self, use))
            continue;
        const figure size = hash_hex((uint64_t)use->bytes);
        const int64_t seen = json_get_integer(sizes, size.text, 0);
        const int64_t added = use->key != SPLIT_TRAIN ? HELD_OUT : seen & TRAINED ? TRAINED_TWICE : TRAINED;
        json_object_set_new(sizes, size.text, json_integer(seen | added));
    }
    use_list alike = {0};
    EACH (use, uses) {
        const int64_t seen = json_get_integer(sizes, hash_hex((uint64_t)use->bytes).text, 0);
        if (is_compared(self, use) &&
            (((seen & HELD_OUT) && (seen & TRAINED)) || ((seen & TRAINED_TWICE) && self->how->settings->split.count)))
            PUSH(&alike, *use);
    }
    json_decref(sizes);
    return alike;
}

/* Marks each file that is compared by its size and hash. */
static bool mark_by_content(const finder *self, use_list *uses, error *err) {
    text_list paths = {0};
    EACH (use, uses)
        if (is_compared(self, use))
            PUSH(&paths, path_of(use));
    uint64_t *hashes = NEW_ARRAY(uint64_t, paths.count + 1), *next = hashes;
    const bool ok = !paths.count || stamp_hash_contents(paths.items, paths.count, self->how->cache_folder,
                                                        self->how->stage, hashes, err);
    EACH (use, uses)
        if (is_compared(self, use))
            use->mark = (file_mark){{(uint64_t)use->bytes, *next++}};
    free(hashes);
    free(paths.items);
    return ok;
}

static bool drop_copies(const finder *self, const use_list *uses, error *err) {
    use_list alike = find_like_sizes(self, uses);
    const bool ok = mark_by_content(self, &alike, err) && settle_repeats(self, &alike, true, err);
    free(alike.items);
    return ok;
}

/* ---- A held-out key that has just the training files ---- */

static bool has_training_files(const use_list *uses, data_split key, bool by_size) {
    json_t *marks[] = {json_object(), json_object()};
    EACH (use, uses)
        if (use->part && (use->key == key || use->key == SPLIT_TRAIN))
            json_object_set_new(marks[use->key == key],
                                (by_size ? hash_hex((uint64_t)use->bytes) : mark_text(use->mark)).text, json_true());
    const bool has = json_object_size(marks[0]) && json_equal(marks[0], marks[1]);
    json_decref(marks[0]);
    json_decref(marks[1]);
    return has;
}

/* Takes the files of such a key out of `uses`, also where their names hold them out, so that they are trained on. */
static bool release_training_files(const finder *self, use_list *uses, data_split key, error *err) {
    if (!self->parts[key].count || !has_training_files(uses, key, true))
        return true;
    use_list hashed = {0};
    EACH (use, uses)
        PUSH(&hashed, *use);
    const bool ok = has_training_files(uses, key, false) || mark_by_content(self, &hashed, err);
    json_t *released = json_object();
    if (ok && has_training_files(&hashed, key, false)) {
        EACH (use, uses)
            if (use->part && use->key == key)
                json_object_set_new(released, mark_text(use->mark).text, json_true());
        size_t kept = 0;
        EACH (use, uses)
            if (use->part ? use->key != key : !json_object_get(released, mark_text(use->mark).text))
                uses->items[kept++] = *use;
        uses->count = kept;
    }
    json_decref(released);
    free(hashed.items);
    return ok;
}

/* A file that one source passed over and another reads is not ignored. */
static bool finish_part(const finder *self, data_part *part, error *err) {
    size_t files = 0;
    EACH (source, &part->sources) {
        source_compact(source);
        files += source->paths.count;
        EACH (path, &source->paths) {
            json_object_del(self->ignored->notable, *path);
            json_object_del(self->ignored->plain, *path);
        }
    }
    return files || !part->sources.count ||
           fail_key(err, "data",
                    "every file of %s is held out, so nothing is left to train on; "
                    "loader.split holds out a part",
                    part->patterns.items[0]);
}

bool data_files_find(const data_files_settings *how, part_list parts[SPLIT_COUNT], ignored_files *ignored, error *err) {
    *ignored = (ignored_files){json_object(), json_object()};
    finder self = {how, parts, ignored, .held_out = json_object()};
    const bool reads_training = !how->evaluates || !parts[SPLIT_VALID].count;
    use_list uses = {0};
    bool ok = find_files_of(&self, SPLIT_VALID, &uses, err) &&
              (!reads_training ||
               (find_files_of(&self, SPLIT_TEST, &uses, err) && find_files_of(&self, SPLIT_TRAIN, &uses, err)));
    add_named_held_out(&self, &uses);
    for (data_split key = SPLIT_VALID; key < SPLIT_COUNT; key++)
        ok = ok && release_training_files(&self, &uses, key, err);
    ok = ok && settle_repeats(&self, &uses, false, err) && drop_copies(&self, &uses, err);
    for (data_split key = 0; key < SPLIT_COUNT; key++)
        EACH (part, &parts[key])
            ok = ok && finish_part(&self, part, err);
    free(uses.items);
    json_decref(self.held_out);
    path_matches_free(&self.named_held_out);
    return ok;
}
