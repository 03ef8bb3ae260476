/* The process in which DuckDB reads Parquet files for the loader. protocol.h has what they say to each other. */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/file.h"
#include "rows.h"
#include "sandbox.h"

enum { FLUSH_BYTES = 1 << 16 };

static buffer unsent;

static void flush(void) {
    if (!descriptor_write(STDIN_FILENO, unsent.items, unsent.count))
        _exit(0); /* the loader wants no more */
    unsent.count = 0;
}

static int take_packed(void *context, const char *bytes, size_t size) {
    (void)context;
    buffer_append(&unsent, bytes, size);
    if (unsent.count >= FLUSH_BYTES)
        flush();
    return 0;
}

static bool send_rows(const char *path, msgpack_packer *out, error *err) {
    parquet_query query = {.path = path};
    if (!query_open(&query, err))
        return false;
    bool ok;
    while ((ok = query_fetch_chunk(&query, err)) && query.chunk)
        rows_pack(&query, out);
    query_close(&query);
    return ok;
}

int main(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* if the loader has died already, the socket is closed */
    closefrom(STDERR_FILENO + 1);
    sandbox_enter();
    msgpack_packer out;
    msgpack_packer_init(&out, NULL, take_packed);
    file_path path;
    error err;
    for (bool ok = true; ok && recv(STDIN_FILENO, &path, sizeof path, MSG_WAITALL) == sizeof path; flush()) {
        ok = send_rows(path.text, &out, &err);
        if (ok) {
            msgpack_pack_nil(&out);
        } else {
            msgpack_pack_array(&out, 2);
            msgpack_pack_int(&out, (int)err.kind);
            pack_text(&out, err.text, strlen(err.text));
        }
    }
    _exit(0);
}
