#include "removed_kernels.h"

#include "formats/run/run_folder.h"

bool removed_kernels_are_in(const manifest_entry *entry) {
    return entry && text_equal(entry->key, "kernels") && text_equal(entry->value, "onednn");
}

void removed_kernels_report(const pipeline *line) {
    manifest stored = {0};
    if (line->has_saved && manifest_read(&stored, path_join(line->folder.text, RUN_MANIFEST).text, &(error){0}) &&
        removed_kernels_are_in(manifest_find(&stored, "trainer", "kernels")) &&
        !removed_kernels_are_in(manifest_find(&line->manifest, "trainer", "kernels")))
        text_print_line(stderr,
                        "gradpipe: %s was trained with the onednn kernels, which were removed; further steps use "
                        "gradpipe's own, which give the same results up to rounding",
                        line->folder.text);
    manifest_free(&stored);
}
