#include "wire/link_key.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zmq.h>

#include "base/file.h"

enum { KEY_CHARACTERS = 40 };

bool link_key_make(const char *path, error *err) {
    char public_text[KEY_CHARACTERS + 1], secret_text[KEY_CHARACTERS + 1];
    if (zmq_curve_keypair(public_text, secret_text) != 0)
        return fail(err, ERR_SYSTEM, "this libzmq was built without CURVE, so it cannot join hosts");
    secret_text[KEY_CHARACTERS] = '\n';
    const int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0 && errno == EEXIST)
        return fail(err, ERR_INPUT, "%s exists, and hosts may be using it; remove it first, or name another", path);
    if (descriptor < 0)
        return fail_errno(err, ERR_INPUT, "creating %s", path);
    bool ok = descriptor_write(descriptor, secret_text, sizeof secret_text) && fsync(descriptor) == 0;
    ok &= close(descriptor) == 0;
    if (!ok) {
        error_set_errno(err, ERR_SYSTEM, "writing %s", path);
        unlink(path);
    }
    return ok;
}

static bool decode(const char *text, size_t size, link_key *out) {
    char *secret_text = text_trimmed(text, size), public_text[KEY_CHARACTERS + 1];
    const bool ok = strlen(secret_text) == KEY_CHARACTERS && zmq_z85_decode(out->secret_half, secret_text) &&
                    zmq_curve_public(public_text, secret_text) == 0 && zmq_z85_decode(out->public_half, public_text);
    free(secret_text);
    return ok;
}

bool link_key_read(const char *path, link_key *out, error *err) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    char text[2 * KEY_CHARACTERS];
    struct stat info;
    const ssize_t size = fstat(descriptor, &info) == 0 ? read(descriptor, text, sizeof text) : -1;
    close(descriptor);
    if (size < 0 || !decode(text, (size_t)size, out))
        return fail(err, ERR_INPUT, "%s is not a key; `gradpipe keygen FILE` makes one", path);
    return !(info.st_mode & (S_IRWXG | S_IRWXO)) ||
           fail(err, ERR_INPUT, "%s is open to other users, who could join the run; chmod 600 it", path);
}
