#include "identity.h"

#include "base/secret.h"
#include "formats/model_folder.h"
#include "formats/run/run_folder.h"

/* NULL while it is unset. */
static const char *identifying_text(const pipeline_stage *owner, const json_t *declared) {
    const char *name = json_get_text(declared, "name");
    return option_resumes_as(declared, "content") ? stage_resolved_fingerprint(owner, name)
                                                  : json_get_text(owner->values, name);
}

static const char *written_value(const manifest *written, const pipeline_stage *owner, const char *name) {
    return text_starts(name, "run.") ? manifest_value(written, "run", name + strlen("run."))
                                     : manifest_value(written, owner->name, name);
}

static bool is_former_fingerprint(const pipeline_stage *owner, const json_t *declared, const json_t *saved) {
    return json_equal(saved,
                      json_object_get(json_object_get(owner->fingerprints, json_get_text(declared, "name")), "former"));
}

static json_t *gather(const pipeline *line, const char *kind, json_t *found) {
    const json_t *declared;
    EACH (owner, &line->stages) {
        EACH_DECLARED (declared, owner) {
            const char *text = identifying_text(owner, declared);
            if (option_resumes_as(declared, kind))
                json_object_set_new(found, option_full_name(owner, json_get_text(declared, "name")).text,
                                    json_text(text));
        }
    }
    return found;
}

json_t *identity_of(const pipeline *line) {
    return gather(line, "content", gather(line, "fixed", json_object()));
}

json_t *identity_length(const pipeline *line) {
    return gather(line, "length", json_object());
}

/* For a key that the run's release did not have: whether it now asks for something that the weights were trained
 * without. A value in run.pipe does not, since an earlier resume resolved it. */
static bool turns_on_new_key(const pipeline *line, const pipeline_stage *owner, const json_t *declared) {
    const char *name = json_get_text(declared, "name"), *written = written_value(&line->manifest, owner, name);
    if (!json_get_flag(declared, "defines_weights") || !written || !*written || text_equal(written, "auto") ||
        text_equal(written, "none") || text_equal(written, "false"))
        return false;
    manifest earlier = {0};
    const bool is_new = manifest_read(&earlier, path_join(line->folder.text, RUN_MANIFEST).text, &(error){0}) &&
                        !text_equal(written, written_value(&earlier, owner, name));
    manifest_free(&earlier);
    return is_new;
}

/* Unless `complete`, a key that its stage may still resolve has not. */
static bool has_changed(const pipeline *line, const pipeline_stage *owner, const json_t *declared, const json_t *saved,
                        bool complete) {
    const json_t *before = json_object_get(saved, option_full_name(owner, json_get_text(declared, "name")).text);
    const char *now = identifying_text(owner, declared);
    bool binding = option_resumes_as(declared, "fixed") || option_resumes_as(declared, "content");
    bool settled = complete || (now && !text_equal(now, "auto"));
    bool same = now ? text_equal(now, json_string_value(before)) ||
                          text_equal(run_stamped_value(now).text, json_string_value(before))
                    : json_is_null(before);
    return binding && settled && !same &&
           (before ? !is_former_fingerprint(owner, declared, before) : turns_on_new_key(line, owner, declared));
}

/* All the keys at once, or following it would only lead to the next. Content is set back by the name that it had in
 * run.pipe. Under the same name it cannot be, unless it follows one that was renamed, as a tokenizer does its model. */
static void advise_resume(const pipeline *line, const json_t *saved, bool complete, buffer *advice) {
    manifest earlier = {0};
    const bool has_names = manifest_read(&earlier, path_join(line->folder.text, RUN_MANIFEST).text, &(error){0});
    json_t *keys = json_object(), *before;
    bool is_renamed = false, is_rewritten = false;
    const json_t *declared;
    EACH (owner, &line->stages) {
        EACH_DECLARED (declared, owner) {
            if (!has_changed(line, owner, declared, saved, complete))
                continue;
            const char *name = json_get_text(declared, "name");
            const file_path key = option_full_name(owner, name);
            const char *was = json_get_text(saved, key.text);
            if (option_resumes_as(declared, "content") || (was && text_starts(was, STAMPED_PATH))) {
                was = written_value(&earlier, owner, name);
                if (!has_names || text_equal(was, json_get_text(owner->values, name))) {
                    is_rewritten = true;
                    continue;
                }
                is_renamed = true;
            }
            json_object_set_new(keys, key.text, json_text(was));
        }
    }
    const char *key, *lead = "; to resume, set";
    json_object_foreach (is_renamed || !is_rewritten ? keys : NULL, key, before) {
        buffer_print(advice, "%s `%s=%s`", lead, key, json_is_string(before) ? json_string_value(before) : "");
        lead = "";
    }
    json_decref(keys);
    manifest_free(&earlier);
}

/* Another folder keeps nothing of this run, so the keys that were given to it earlier must be given again. */
static void print_kept_keys(const pipeline *line, bool needs_length, buffer *advice) {
    EACH (entry, &line->manifest.entries) {
        const bool of_run = text_equal(entry->section, "run"), is_epochs = of_run && text_equal(entry->key, "epochs");
        const bool is_replaced = (of_run && text_equal(entry->key, "from")) ||
                                 (needs_length && (is_epochs || (of_run && text_equal(entry->key, "steps"))));
        if (entry->inherited && !entry->derived && !is_replaced)
            buffer_print(advice, " `%s.%s=%s`", entry->section, entry->key, entry->value);
        else if (needs_length && is_epochs && entry->overridden && *entry->value)
            buffer_print(advice, " `run.epochs=`");
    }
}

/* The loader refuses such a branch, which could validate on records that its parent trained on. */
static bool holds_out_other_records(const pipeline *line, const json_t *saved, bool complete) {
    const pipeline_stage *loader = pipeline_find(line, "loader");
    if (!loader || !manifest_value(&line->manifest, "loader", "split"))
        return false;
    bool differs = false;
    const json_t *declared;
    EACH_DECLARED (declared, loader) {
        const char *name = json_get_text(declared, "name");
        if (!has_changed(line, loader, declared, saved, complete))
            continue;
        if (text_equal(name, "split_seed"))
            return false;
        differs |= text_equal(name, "data") || text_equal(name, "split") || text_equal(name, "stratify");
    }
    return differs;
}

/* A branch needs a checkpoint, weights that keep their meaning, its parent's split, and steps that are left to take. */
static void advise_branch(const pipeline *line, const json_t *saved, bool complete, buffer *advice) {
    if (holds_out_other_records(line, saved, complete))
        return;
    const json_t *declared;
    EACH (owner, &line->stages)
        EACH_DECLARED (declared, owner)
            if (json_get_flag(declared, "defines_weights") && has_changed(line, owner, declared, saved, complete))
                return;
    step_list steps = run_checkpoint_steps(line->folder.text);
    json_t *stamp = run_final_stamp(line->folder.text);
    if (steps.count) {
        const int64_t newest = steps.items[steps.count - 1];
        const char *length = manifest_value(&line->manifest, "run", "steps");
        const bool needs_length =
            length ? strtod(length, NULL) <= (double)newest : json_get_integer(stamp, "step", -1) >= newest;
        buffer_print(advice, "; to branch, also set `run.from=%s`", line->folder.text);
        print_kept_keys(line, needs_length, advice);
        if (needs_length)
            buffer_print(advice, " and a run.steps above %" PRId64, newest);
    }
    json_decref(stamp);
    free(steps.items);
}

void identity_advise_other_runs(const pipeline *line, const json_t *saved, bool complete, buffer *advice) {
    buffer_print(advice, "; to start afresh, set another run.dir");
    advise_branch(line, saved, complete, advice);
}

static bool refuse_change(const pipeline *line, const pipeline_stage *owner, const json_t *declared,
                          const json_t *saved, bool complete, error *err) {
    const char *name = json_get_text(declared, "name"), *now = json_get_text(owner->values, name);
    const char *before = json_get_text(saved, option_full_name(owner, name).text);
    buffer text = {0};
    if (option_resumes_as(declared, "content"))
        buffer_print(&text, "%s is not what it was trained with", now ? now : "what it finds now");
    else
        buffer_print(&text, "it was trained with %s, not %s", before ? before : "none", now ? now : "none");
    advise_resume(line, saved, complete, &text);
    identity_advise_other_runs(line, saved, complete, &text);
    error_set(err, ERR_INPUT, "cannot resume %s: %s", line->folder.text, text.items);
    free(text.items);
    pipeline_locate_error(line, owner, name, err);
    return false;
}

bool identity_check(const pipeline *line, const json_t *saved, bool complete, error *err) {
    const json_t *declared;
    EACH (owner, &line->stages)
        EACH_DECLARED (declared, owner)
            if (has_changed(line, owner, declared, saved, complete))
                return refuse_change(line, owner, declared, saved, complete, err);
    return true;
}

/* That of the run's newest checkpoint, or else of its final/; or NULL. */
static json_t *read_saved_identity(const char *run) {
    step_list steps = run_checkpoint_steps(run);
    json_t *saved =
        steps.count ? model_folder_record(run_checkpoint_path(run, steps.items[steps.count - 1]).text) : NULL;
    if (!saved)
        saved = run_final_stamp(run);
    json_t *identity = json_incref(json_object_get(saved, "identity"));
    json_decref(saved);
    free(steps.items);
    return identity;
}

static bool asks_for_own_split(const manifest *written) {
    EACH (entry, &written->entries)
        if (entry->overridden && text_equal(entry->section, "loader") && text_starts(entry->key, "split"))
            return true;
    return false;
}

bool identity_check_split(const pipeline *line, error *err) {
    const pipeline_stage *loader = pipeline_find(line, "loader");
    const char *run = manifest_value(&line->manifest, "run", "model");
    const char *now = loader ? stage_resolved_fingerprint(loader, "data") : NULL;
    if (!now || !run || !manifest_value(&line->manifest, "loader", "split") || asks_for_own_split(&line->manifest))
        return true;
    json_t *saved = read_saved_identity(model_folder_run(path_expand(run).text).text);
    const char *before = json_get_text(saved, "loader.data");
    const bool is_same = !before || text_equal(before, now);
    json_decref(saved);
    return is_same || fail(err, ERR_INPUT,
                           "%s is not the data that %s was trained with, so its split could hold rows that were "
                           "trained on; name the rows to measure as loader.valid",
                           manifest_value(&line->manifest, "loader", "data"), run);
}

static void write_values(buffer *out, const json_t *values, bool of_run) {
    const char *name;
    json_t *value;
    json_object_foreach ((json_t *)values, name, value)
        if (json_is_string(value) && text_starts(name, "run.") == of_run)
            manifest_write_entry(out, of_run ? name + strlen("run.") : name, json_string_value(value));
}

/* A changed value lives on in the new text, but a comment would not. */
static bool keep_users_manifest(const char *folder, error *err) {
    buffer text = {0};
    const bool is_users = file_read(path_join(folder, RUN_MANIFEST).text, &text, &(error){0}) &&
                          (!text_starts(text.items, RUN_MANIFEST_HEADING) ||
                           manifest_has_comment(text.items + strlen(RUN_MANIFEST_HEADING)));
    free(text.items);
    return !is_users || run_keep_file(folder, RUN_MANIFEST, err);
}

bool identity_write_manifest(const pipeline *line, error *err) {
    buffer text = {0};
    json_t *shared = json_copy(line->own_values), *value;
    json_object_set_new(shared, "run.dir", json_text(line->folder.text));
    const char *name;
    EACH (owner, &line->stages)
        json_object_foreach (owner->values, name, value)
            if (json_is_string(value))
                json_object_set(shared, name, value);
    buffer_print(&text, RUN_MANIFEST_HEADING "[run]\n");
    write_values(&text, shared, true);
    json_decref(shared);
    EACH (owner, &line->stages) {
        if (owner->is_added_logger)
            continue;
        buffer_print(&text, "\n[%s]\n", owner->name);
        if (owner->command)
            manifest_write_entry(&text, "command", owner->command);
        write_values(&text, owner->values, false);
    }
    buffer_print(&text, "\n[wiring]\n");
    EACH (edge, &line->manifest.edges)
        buffer_print(&text, "%s %s %s\n", edge->from, edge->both_ways ? "<->" : "->", edge->to);
    secret_hide(text.items, text.count);
    bool ok = keep_users_manifest(line->folder.text, err) &&
              file_replace(path_join(line->folder.text, RUN_MANIFEST).text, text.items, text.count, true, err);
    free(text.items);
    return ok;
}
