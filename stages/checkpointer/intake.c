#include "intake.h"

#include "formats/run/checkpoint.h"

/* Runs shorter than this are gathered before they are written. */
enum { GATHERED_BYTES = 1 << 20 };

/* One trainer's stream. */
typedef struct {
    json_t *header;     /* of its oldest snapshot that has no answer, or NULL */
    json_t *inbox;      /* the headers and chunks that follow; its ring bounds them */
    int64_t used_bytes; /* of the first chunk */
    rank_piece piece;   /* of the tensor that is being written */
    int64_t next, end;  /* what is left of that piece */
} source;

struct intake {
    stage *stage;
    port *trainers;
    source *sources;
    const json_t *header; /* of the snapshot under way */
    int first, end;       /* its senders */
    json_t *settled;      /* the newest outcome that an earlier checkpointer gave to a trainer, or NULL */
    safetensors_writer *file;
    buffer gathered;
};

intake *intake_new(stage *owner) {
    intake *self = NEW(intake);
    port *trainers = stage_port(owner, "snapshots");
    *self = (intake){owner, trainers, .sources = NEW_ARRAY(source, trainers->peer_count)};
    for (int peer = 0; peer < trainers->peer_count; peer++)
        self->sources[peer].inbox = json_array();
    return self;
}

/* 0 for a snapshot that is whole. */
static int64_t shard_number(const json_t *message) {
    return json_get_integer(message, "shard_number", 0);
}

/* Takes in one message; false once the stage is finishing. */
static bool receive(intake *self) {
    int peer;
    json_t *message = stage_receive(self->stage, self->trainers, &peer);
    if (!message)
        return false;
    if (message_is(message, "settled") && shard_number(message) > shard_number(self->settled)) {
        json_decref(self->settled);
        self->settled = json_incref(message);
    }
    if (message_is(message, "snapshot") || message_is(message, "chunk"))
        json_array_append(self->sources[peer].inbox, message);
    json_decref(message);
    return true;
}

static void answer(intake *self, int rank, const char *cause) {
    source *to = &self->sources[rank];
    port_send(self->trainers, rank,
              message_new(cause ? "failed" : "saved", message_step(to->header),
                          cause ? json_build("{so}", "cause", json_text(cause)) : NULL));
    json_decref(to->header);
    *to = (source){.inbox = to->inbox};
}

/* Finds a trainer's next header, and skips the chunks of a snapshot that has been answered. If another trainer already
 * has the outcome of a snapshot, it will not send its shard again, so this trainer is given that same outcome. */
static const json_t *advance(intake *self, int rank) {
    source *from = &self->sources[rank];
    for (;;) {
        if (shard_number(from->header) > 0 && shard_number(from->header) <= shard_number(self->settled))
            answer(self, rank, json_get_text(self->settled, "cause"));
        json_t *message = json_array_get(from->inbox, 0);
        if (from->header || !message)
            return from->header;
        from->header = message_is(message, "snapshot") ? json_incref(message) : NULL;
        json_array_remove(from->inbox, 0);
    }
}

static bool choose_senders(intake *self) {
    int shards = 0;
    for (int rank = 0; rank < self->trainers->peer_count; rank++) {
        const json_t *header = advance(self, rank);
        self->first = rank;
        self->end = rank + 1;
        if (header && shard_number(header) == 0)
            return true;
        shards += header != NULL;
    }
    self->first = 0;
    return shards == self->end;
}

const json_t *intake_next(intake *self) {
    while (!choose_senders(self))
        if (!receive(self))
            return NULL;
    self->header = self->sources[self->first].header;
    for (const source *from = self->sources + self->first; from < self->sources + self->end; from++)
        if (shard_number(from->header) != shard_number(self->header) ||
            message_step(from->header) != message_step(self->header))
            message_reject(from->header, "all trainers must send shards of one `shard_number` and step");
    return self->header;
}

/* NULL once the stage is finishing. */
static const json_t *await_chunk(intake *self, source *from) {
    for (;;) {
        const json_t *message = json_array_get(from->inbox, 0);
        if (message && message_is(message, "chunk") && message_step(message) == message_step(from->header))
            return message;
        if (message)
            json_array_remove(from->inbox, 0);
        else if (!receive(self))
            return NULL;
    }
}

static bool flush(intake *self, error *err) {
    const int64_t bytes = (int64_t)self->gathered.count;
    self->gathered.count = 0;
    return bytes == 0 || safetensors_append(self->file, self->gathered.items, bytes, err);
}

static bool put(intake *self, const char *data, int64_t bytes, error *err) {
    if (bytes >= GATHERED_BYTES)
        return flush(self, err) && safetensors_append(self->file, data, bytes, err);
    buffer_append(&self->gathered, data, (size_t)bytes);
    return self->gathered.count < GATHERED_BYTES || flush(self, err);
}

/* Moves the next `wanted` bytes of a trainer's stream to the file. */
static bool copy(intake *self, int rank, int64_t wanted, error *err) {
    source *from = &self->sources[rank];
    while (wanted > 0) {
        const json_t *chunk = await_chunk(self, from);
        if (!chunk)
            return fail(err, ERR_SYSTEM, "the run ended in the middle of a save");
        const int64_t offset = json_get_integer(chunk, "offset", -1), bytes = json_get_integer(chunk, "bytes", -1);
        const char *data = segment_view(&self->trainers->peers[rank].memory, offset, bytes);
        if (!data)
            message_reject(chunk, "its `offset` and `bytes` lie outside the segment");
        const int64_t part = MIN(wanted, bytes - from->used_bytes);
        if (!put(self, data + from->used_bytes, part, err))
            return false;
        wanted -= part;
        from->used_bytes += part;
        if (from->used_bytes < bytes)
            continue;
        port_send(self->trainers, rank,
                  message_new("taken", message_step(chunk), json_build("{sI}", "offset", offset)));
        stage_progress(self->stage, message_step(chunk), "writing %s", self->file->path.text);
        json_array_remove(from->inbox, 0);
        from->used_bytes = 0;
    }
    return true;
}

static const json_t *tensors_of(const json_t *header, size_t file) {
    return json_object_get(json_array_get(json_object_get(header, "files"), file), "tensors");
}

dtype intake_tensor_type(const json_t *header, const json_t *tensor) {
    const char *name = json_get_text(tensor, "name");
    const int64_t elements = shape_elements(json_object_get(tensor, "shape"));
    if (!name || elements < 0)
        message_reject(header, "each tensor needs a name and a shape");
    dtype type = DTYPE_F32;
    if (json_object_get(tensor, "dtype") && !dtype_from_name(json_get_text(tensor, "dtype"), &type))
        message_reject(header, "the `dtype` of %s must be one of " DTYPE_CHOICES ", or a quantised type", name);
    if (!dtype_is_whole_blocks(type, elements))
        message_reject(header, "%s is not whole blocks of %s", name, dtype_name(type));
    return type;
}

/* Reads which part of a tensor a trainer sends. `leading` is the first trainer's entry for that tensor. */
static void begin_tensor(source *from, const json_t *entry, const json_t *leading, int64_t elements) {
    rank_piece *piece = &from->piece;
    int64_t count = elements;
    *piece = (rank_piece){0};
    from->next = 0;
    bool ok = json_equal(json_object_get(entry, "name"), json_object_get(leading, "name"));
    if (ok && shard_number(from->header) > 0)
        ok = json_unpack((json_t *)entry, "{sI sI}", "first", &from->next, "count", &count) == 0 &&
             checkpoint_piece_read(json_object_get(entry, "piece"), piece);
    if (ok && (piece->period || piece_has_sections(piece)))
        ok = piece_is_within(piece, elements);
    const int64_t held = ok ? piece_before(piece, elements) : elements;
    if (!ok || from->next < 0 || count < 0 || count > held - from->next)
        message_reject(from->header,
                       "its entry for %s must have that name, and a `first` and `count` within the tensor",
                       json_get_text(leading, "name"));
    const dtype type = intake_tensor_type(from->header, leading);
    if (!text_equal(json_get_text(entry, "dtype") ? json_get_text(entry, "dtype") : dtype_name(DTYPE_F32),
                    dtype_name(type)) ||
        !dtype_is_whole_blocks(type, from->next | count | piece_alignment(piece)))
        message_reject(from->header, "its entry for %s must hold whole blocks of %s, as the first trainer's does",
                       json_get_text(leading, "name"), dtype_name(type));
    from->end = from->next + count;
}

static bool comes_next(const source *from, int64_t index) {
    return from->next < from->end && piece_index(&from->piece, from->next) == index;
}

static bool merge_tensor(intake *self, size_t file, size_t index, error *err) {
    const json_t *leading = json_array_get(tensors_of(self->header, file), index);
    const int64_t elements = shape_elements(json_object_get(leading, "shape"));
    const dtype type = intake_tensor_type(self->header, leading);
    int64_t promised = 0;
    for (source *from = self->sources + self->first; from < self->sources + self->end; from++) {
        begin_tensor(from, json_array_get(tensors_of(from->header, file), index), leading, elements);
        promised += from->end - from->next;
    }
    for (int64_t done = 0, run; done < MAX(elements, promised); done += run) {
        int rank = self->first;
        while (!comes_next(&self->sources[rank], done))
            if (++rank == self->end)
                message_reject(self->header, "the shards of %s leave a gap or overlap", json_get_text(leading, "name"));
        source *from = &self->sources[rank];
        run = piece_run(&from->piece, from->next, from->end);
        from->next += run;
        if (!copy(self, rank, dtype_bytes(type, run), err))
            return false;
    }
    return true;
}

bool intake_fill(intake *self, size_t index, safetensors_writer *file, error *err) {
    self->file = file;
    for (size_t tensor = 0; tensor < json_array_size(tensors_of(self->header, index)); tensor++)
        if (!merge_tensor(self, index, tensor, err))
            return false;
    for (const source *from = self->sources + self->first; from < self->sources + self->end; from++)
        if (from->used_bytes)
            message_reject(json_array_get(from->inbox, 0), "it goes past the end of its file");
    return flush(self, err);
}

json_t *intake_list_shard(intake *self, int rank) {
    source *from = &self->sources[rank];
    json_t *parts = json_array(), *leading;
    size_t index;
    for (size_t file = 0; file < json_array_size(json_object_get(self->header, "files")); file++) {
        json_array_foreach (tensors_of(self->header, file), index, leading) {
            json_t *entry = json_array_get(tensors_of(from->header, file), index);
            begin_tensor(from, entry, leading, shape_elements(json_object_get(leading, "shape")));
            if (from->end == from->next)
                continue;
            json_t *part = json_build("{s[I]}", "shape", from->end - from->next);
            json_object_update_missing(part, entry);
            json_array_append_new(parts, part);
        }
    }
    return parts;
}

bool intake_fill_shard(intake *self, int rank, safetensors_writer *file, error *err) {
    self->file = file;
    if (!copy(self, rank, file->total_bytes - file->written_bytes, err))
        return false;
    if (self->sources[rank].used_bytes)
        message_reject(json_array_get(self->sources[rank].inbox, 0), "it goes past the end of its file");
    return flush(self, err);
}

void intake_answer(intake *self, const char *cause) {
    for (int rank = self->first; rank < self->end; rank++)
        answer(self, rank, cause);
    self->gathered.count = 0;
}
