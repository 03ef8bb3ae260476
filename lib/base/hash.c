#include "base/hash.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "base/pulse.h"

bool hash_file(const char *path, uint64_t *hash, error *err) {
    if (!file_check_regular(path, err))
        return false;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    XXH3_state_t *state = XXH3_createState();
    CHECK(state);
    XXH3_64bits_reset(state);
    char piece[1 << 17];
    ssize_t got;
    while ((got = TEMP_FAILURE_RETRY(read(descriptor, piece, sizeof piece))) > 0) {
        XXH3_64bits_update(state, piece, (size_t)got);
        pulse();
    }
    bool ok = got == 0 || fail_errno(err, ERR_INPUT, "%s", path);
    *hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    close(descriptor);
    return ok;
}

figure hash_hex(uint64_t hash) {
    figure out;
    snprintf(out.text, sizeof out.text, "%016" PRIx64, hash);
    return out;
}
