#include "keygen.h"

#include "base/file.h"
#include "base/options.h"
#include "wire/link_key.h"

int keygen_main(int argc, char **argv) {
    text_list words = options_command(
        argc, argv, "FILE", "Makes a key for run.key, which only you can read. Whoever holds it can join your runs.",
        NULL, NULL);
    error err;
    const bool ok = link_key_make(path_expand(words.items[0]).text, &err);
    text_list_free(&words);
    return ok ? 0 : error_print("gradpipe keygen", &err);
}
