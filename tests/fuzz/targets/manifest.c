/* A manifest as an editor saved it. Each value that is read must read back the same from a run.pipe. */
#include "supervisor/manifest/manifest.h"

#include "base/decoder.h"
#include "tests/fuzz/fuzz.h"

static void check_written(const manifest_entry *entry) {
    buffer text = {0};
    manifest again = {0};
    error err;
    buffer_print(&text, "[%s]\n", entry->section);
    manifest_write_entry(&text, entry->key, entry->value);
    CHECK(manifest_parse(&again, "run.pipe", text.items, text.count, &err));
    CHECK(again.entries.count == 1 && text_equal(again.entries.items[0].value, entry->value));
    manifest_free(&again);
    free(text.items);
}

void fuzz_manifest(const char *data, size_t size) {
    text_decoder decoder = {0};
    buffer text = {0};
    manifest read = {0};
    error err = {0};
    if (fuzz_accepted(text_decode(&decoder, data, size, true, &text, &err) &&
                          manifest_parse(&read, "fuzz.pipe", text.items, text.count, &err),
                      &err))
        EACH (entry, &read.entries)
            check_written(entry);
    fuzz_accepted(manifest_override(&read, text.items, &err), &err);
    manifest_free(&read);
    free(text.items);
    text_decoder_free(&decoder);
}
