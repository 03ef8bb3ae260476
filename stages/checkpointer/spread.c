#include "spread.h"

#include <sys/stat.h>
#include <unistd.h>

#include "formats/run/checkpoint.h"
#include "formats/run/run_folder.h"

static int64_t number_of(const json_t *header) {
    int64_t number;
    message_take(header, "{sI}", "shard_number", &number);
    return number;
}

static file_path receipt_path(const char *draft, int host) {
    return path_format("%s/host-%d.json", draft, host);
}

/* ---- On every host ---- */

static bool write_shard(intake *source, int rank, const char *path, json_t *receipt, error *err) {
    json_t *parts = intake_list_shard(source, rank), *part, *by_tensor = json_object_get(receipt, "parts");
    safetensors_writer file = {0};
    uint64_t hash = 0;
    const bool ok = !json_array_size(parts) ||
                    (safetensors_create(&file, path, parts, DTYPE_F32, err) &&
                     intake_fill_shard(source, rank, &file, err) && safetensors_finish(&file, &hash, err));
    if (ok && json_array_size(parts))
        json_object_set_new(json_object_get(receipt, "files"), path_name(path),
                            checkpoint_file_entry(file.total_bytes, hash));
    size_t index;
    json_array_foreach (parts, index, part) {
        const char *name = json_get_text(part, "name");
        if (!json_object_get(by_tensor, name))
            json_object_set_new(by_tensor, name, json_array());
        json_array_append_new(json_object_get(by_tensor, name),
                              json_build("{ss sO sO sO*}", "file", path_name(path), "first",
                                         json_object_get(part, "first"), "count", json_object_get(part, "count"),
                                         "piece", json_object_get(part, "piece")));
    }
    json_decref(parts);
    return ok;
}

static bool write_own(stage *self, intake *source, const char *draft, error *err) {
    const int ranks = stage_port(self, "snapshots")->peer_count;
    json_t *receipt = json_build("{s{} s{}}", "files", "parts");
    bool ok = true;
    for (int rank = 0; ok && rank < ranks; rank++)
        ok = write_shard(source, rank, path_format("%s/" CHECKPOINT_SHARD, draft, self->host_rank * ranks + rank).text,
                         receipt, err);
    ok = ok && json_write_file(receipt_path(draft, self->host_rank).text, receipt, true, err);
    json_decref(receipt);
    return ok;
}

/* The fact, once one of its two fields has reached `number`; NULL if the stage is finishing first. It lasts until the
 * stage next attends. */
static const json_t *await_fact(stage *self, const char *name, const char *whom, const char *field, const char *other,
                                int64_t number) {
    const json_t *fact;
    while (fact = stage_fact(self, name),
           MAX(json_get_integer(fact, field, 0), json_get_integer(fact, other, 0)) < number && !self->finishing) {
        stage_waits_for(self, whom);
        stage_wait(self, NULL, -1, -1);
    }
    stage_waits_for(self, NULL);
    return MAX(json_get_integer(fact, field, 0), json_get_integer(fact, other, 0)) < number ? NULL : fact;
}

/* ---- On host 0 ---- */

/* The fact `draft`, which only ever moves on. */
static void announce(stage *self, json_t *fields) {
    static json_t *draft;
    draft = draft ? draft : json_object();
    json_object_update_new(draft, fields);
    stage_publish(self, "draft", json_incref(draft));
}

/* Waits for all, also after a failure. The first cause counts. */
static bool await_reports(stage *self, int64_t number, bool ok, error *err) {
    static figure whom;
    for (int host = 1; host < self->hosts; host++) {
        snprintf(whom.text, sizeof whom.text, "host %d", host);
        const json_t *report =
            await_fact(self, path_format("shards.%d", host).text, whom.text, "written", "failed", number);
        const char *cause = report ? json_get_text(report, "cause") : "the run ended in the middle of a save";
        if (ok && cause)
            ok = fail(err, ERR_SYSTEM, "host %d: %s", host, cause);
    }
    return ok;
}

/* What another host has synced must be here, whole: a file system that is not shared alike would lose it. */
static bool check_present(const char *draft, const json_t *files, error *err) {
    const char *name;
    const json_t *entry;
    json_object_foreach ((json_t *)files, name, entry) {
        struct stat info;
        const file_path path = path_join(draft, name);
        if (stat(path.text, &info) != 0)
            return fail_errno(err, ERR_SYSTEM, "%s", path.text);
        if (info.st_size != json_get_integer(entry, "bytes", -1))
            return fail(err, ERR_SYSTEM, "%s is not as long as its host wrote it", path.text);
    }
    return true;
}

static bool take_receipt(const char *draft, int host, json_t *index, json_t *all_parts, error *err) {
    const file_path path = receipt_path(draft, host);
    json_t *receipt, *parts;
    if (!json_read_file(path.text, &receipt, err))
        return false;
    const char *name;
    json_object_foreach (json_object_get(receipt, "parts"), name, parts)
        if (json_array_extend(json_object_get(all_parts, name), parts) != 0)
            json_object_set(all_parts, name, parts);
    json_object_update(json_object_get(index, "files"), json_object_get(receipt, "files"));
    const bool ok = check_present(draft, json_object_get(receipt, "files"), err);
    json_decref(receipt);
    unlink(path.text);
    return ok;
}

bool spread_gather(stage *self, intake *source, const json_t *header, const char *draft, json_t *index, error *err) {
    announce(self, json_build("{sI}", "opened", number_of(header)));
    bool ok = await_reports(self, number_of(header), write_own(self, source, draft, err), err);
    json_t *all_parts = json_object(), *entry;
    for (int host = 0; ok && host < self->hosts; host++)
        ok = take_receipt(draft, host, index, all_parts, err);
    const char *name;
    json_object_foreach (json_object_get(index, "tensors"), name, entry)
        if (ok && !checkpoint_place_parts(index, entry, json_object_get(all_parts, name)))
            message_reject(header, "the shards of %s leave a gap or overlap", name);
    json_decref(all_parts);
    if (!ok)
        err->kind = ERR_SYSTEM;
    return ok;
}

void spread_settle(stage *self, const json_t *header, const char *cause) {
    announce(self, json_build("{sI so}", "settled", number_of(header), "cause", json_text(cause)));
}

/* ---- On the others ---- */

/* Host 0 may settle a snapshot without opening it, for want of room. If it has got past this one meanwhile, which
 * takes just that, the next one's failure stands for both. */
void spread_follow(stage *self) {
    intake *source = intake_new(self);
    for (const json_t *header; (header = intake_next(source));) {
        const int64_t number = number_of(header), step = message_step(header);
        const json_t *draft = await_fact(self, "draft", "host 0", "opened", "settled", number);
        error err;
        if (draft && json_get_integer(draft, "opened", 0) == number)
            stage_publish(self, "shards",
                          write_own(self, source, run_draft_path(self->folder, step).text, &err)
                              ? json_build("{sI}", "written", number)
                              : json_build("{sI so}", "failed", number, "cause", json_text(err.text)));
        if (!(draft = await_fact(self, "draft", "host 0", "settled", "settled", number)))
            return;
        intake_answer(source, json_get_text(draft, "cause"));
        stage_progress(self, step, "waiting for a snapshot");
    }
}
