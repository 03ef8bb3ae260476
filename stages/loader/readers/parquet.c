#include "parquet.h"

#include <errno.h>
#include <fcntl.h>
#include <msgpack.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/pulse.h"
#include "base/system/subprocess.h"
#include "stages/loader/parquet_helper/protocol.h"

enum { READ_BYTES = 1 << 18 };

struct parquet_reader {
    const char *path;
    subprocess helper;
    msgpack_unpacker unread;
    bool ended;
};

/* The helper of the last file serves the next, since loading DuckDB takes longer than reading a small file. */
static subprocess idle; /* its pid is 0 if there is none */

/* Returns its wait status. One that is already dying keeps the status of that death. */
static int end_helper(subprocess *helper) {
    int status = 0;
    if (helper->pid) {
        kill(helper->pid, SIGKILL);
        status = subprocess_wait(helper);
        close(helper->channel);
    }
    *helper = (subprocess){0};
    return status;
}

/* SIGKILL comes from outside, so the loader dies too and is started again. */
static bool fail_with_helper(parquet_reader *reader, error *err) {
    const int status = end_helper(&reader->helper);
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
        die("%s: the process that reads it through DuckDB was killed", reader->path);
    if (WIFSIGNALED(status))
        return fail(err, ERR_INPUT, "%s may be damaged: DuckDB crashed while reading it (%s)", reader->path,
                    strsignal(WTERMSIG(status)));
    return fail(err, ERR_SYSTEM, "%s: the process that reads it through DuckDB exited with code %d", reader->path,
                WEXITSTATUS(status));
}

/* Before DuckDB is asked for, since installing it would not help. */
static bool check_marks(const char *path, error *err) {
    char first[4], last[4];
    struct stat info;
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    const bool starts =
        descriptor_read_at(descriptor, first, sizeof first, 0) && memcmp(first, "PAR1", sizeof first) == 0;
    const bool ends = fstat(descriptor, &info) == 0 &&
                      descriptor_read_at(descriptor, last, sizeof last, info.st_size - (off_t)sizeof last) &&
                      memcmp(last, "PAR1", sizeof last) == 0;
    close(descriptor);
    if (!starts)
        return fail(err, ERR_INPUT, "%s is not a Parquet file: it does not start with PAR1", path);
    return ends || fail(err, ERR_INPUT, "%s is truncated: it lacks Parquet's footer", path);
}

bool parquet_open(const char *path, parquet_reader **out, error *err) {
    parquet_reader *reader = *out = NEW(parquet_reader);
    reader->path = path;
    CHECK(msgpack_unpacker_init(&reader->unread, READ_BYTES));
    if (!check_marks(path, err))
        return false;
    reader->helper = idle;
    idle = (subprocess){0};
    if (!reader->helper.pid &&
        !subprocess_start(&reader->helper, SUBPROCESS_SERVES, (const char *[]){PARQUET_HELPER, NULL}, err))
        return wrap(err, "%s", path);
    file_path request = {0};
    snprintf(request.text, sizeof request.text, "%s", path);
    return send(reader->helper.channel, &request, sizeof request, MSG_NOSIGNAL) == sizeof request ||
           fail_with_helper(reader, err);
}

static json_t *value_of(const msgpack_object *packed, size_t *bytes);

static json_t *string_of(const msgpack_object_str *string, size_t *bytes) {
    json_t *value = json_stringn(string->size ? string->ptr : "", string->size);
    *bytes += string->size;
    /* Neither text nor missing: a record that has a picture must not pass for a whole one without it. */
    return value ? value
                 : json_build(
                       "{ss}", "bytes",
                       "binary data such as a picture or a sound, which is not valid UTF-8 and cannot be read as text");
}

static json_t *object_of(const msgpack_object_map *map, bool keeps_nulls, size_t *bytes) {
    json_t *object = json_object();
    for (const msgpack_object_kv *pair = map->ptr; pair != NULL && pair < map->ptr + map->size; pair++) {
        json_t *value = value_of(&pair->val, bytes);
        if (pair->key.type == MSGPACK_OBJECT_STR && (keeps_nulls || !json_is_null(value)))
            json_object_setn_new(object, pair->key.via.str.size ? pair->key.via.str.ptr : "", pair->key.via.str.size,
                                 value);
        else
            json_decref(value);
    }
    return object;
}

static json_t *array_of(const msgpack_object_array *items, size_t *bytes) {
    json_t *array = json_array();
    for (uint32_t i = 0; i < items->size; i++)
        json_array_append_new(array, value_of(&items->ptr[i], bytes));
    return array;
}

static json_t *value_of(const msgpack_object *packed, size_t *bytes) {
    *bytes += sizeof(int64_t);
    switch (packed->type) {
    case MSGPACK_OBJECT_BOOLEAN:
        return json_boolean(packed->via.boolean);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return json_integer(packed->via.i64);
    case MSGPACK_OBJECT_FLOAT64:
        return json_figure(packed->via.f64);
    case MSGPACK_OBJECT_STR:
        return string_of(&packed->via.str, bytes);
    case MSGPACK_OBJECT_ARRAY:
        return array_of(&packed->via.array, bytes);
    case MSGPACK_OBJECT_MAP:
        return object_of(&packed->via.map, false, bytes);
    default:
        return json_null();
    }
}

/* Waits until `unread` holds a whole value. */
static bool receive(parquet_reader *reader, error *err) {
    msgpack_unpacker *unread = &reader->unread;
    int state;
    while ((state = msgpack_unpacker_execute(unread)) == 0) {
        if (!msgpack_unpacker_reserve_buffer(unread, READ_BYTES / 4))
            die("out of memory while reading %s", reader->path);
        const ssize_t got = TEMP_FAILURE_RETRY(
            recv(reader->helper.channel, msgpack_unpacker_buffer(unread), msgpack_unpacker_buffer_capacity(unread), 0));
        if (got <= 0)
            return fail_with_helper(reader, err);
        msgpack_unpacker_buffer_consumed(unread, (size_t)got);
        pulse();
    }
    return state > 0 || fail(err, ERR_INPUT, "%s has a value that is nested too deeply, or too large", reader->path);
}

bool parquet_next(parquet_reader *reader, json_t **row, size_t *bytes, error *err) {
    if (!receive(reader, err))
        return false;
    const msgpack_object answer = msgpack_unpacker_data(&reader->unread);
    if (answer.type == MSGPACK_OBJECT_ARRAY) {
        const msgpack_object *cause = answer.via.array.ptr;
        return fail(err, (error_kind)cause[0].via.i64, "%.*s", (int)cause[1].via.str.size, cause[1].via.str.ptr);
    }
    reader->ended = answer.type != MSGPACK_OBJECT_MAP;
    *row = reader->ended ? NULL : object_of(&answer.via.map, true, bytes);
    CHECK(msgpack_unpacker_flush_zone(&reader->unread));
    msgpack_unpacker_reset_zone(&reader->unread);
    msgpack_unpacker_reset(&reader->unread);
    return true;
}

void parquet_close(parquet_reader *reader) {
    if (!reader)
        return;
    if (reader->ended && !idle.pid)
        idle = reader->helper;
    else
        end_helper(&reader->helper);
    msgpack_unpacker_destroy(&reader->unread);
    free(reader);
}

void parquet_end_helper(void) {
    end_helper(&idle);
}
