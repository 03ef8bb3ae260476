#include "compute/host_memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include "base/text.h"

enum { ALIGNMENT = 64, GUARD_BYTES = 192, HUGE_PAGE_BYTES = 2 << 20, REGION_BYTES = 256 << 20 };

/* Regions start at different places in a page. On a Zen 3, AdamW takes several times as long if the weights, the
 * gradient and the moments lie exactly 256 MiB apart, as they would for a model of DistilBERT's size. */
enum { STAGGER_BYTES = 17 * ALIGNMENT, STAGGERS = 16 };

void *host_memory_cut(host_memory *self, int64_t bytes) {
    /* The gap catches overruns under AddressSanitizer, and keeps arrays of equal size off the same cache sets. */
    int64_t needed = round_up(bytes, ALIGNMENT) + GUARD_BYTES;
    if (self->uncut.bytes < needed) {
        const int64_t skipped = (int64_t)(self->regions.count % STAGGERS) * STAGGER_BYTES;
        extent region = {.bytes = round_up(MAX(skipped + needed, REGION_BYTES), HUGE_PAGE_BYTES)};
        region.start = mmap(NULL, (size_t)region.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (region.start == MAP_FAILED)
            die("out of memory: wanted %s", figure_bytes(region.bytes).text);
        madvise(region.start, (size_t)region.bytes, MADV_HUGEPAGE);
        PUSH(&self->regions, region);
        self->uncut = (extent){region.start + skipped, region.bytes - skipped};
    }
    char *block = self->uncut.start;
    ASAN_POISON_MEMORY_REGION(block, (size_t)needed);
    self->uncut = (extent){block + needed, self->uncut.bytes - needed};
    return block;
}

void host_memory_free(host_memory *self) {
    EACH (region, &self->regions) {
        ASAN_UNPOISON_MEMORY_REGION(region->start, (size_t)region->bytes);
        munmap(region->start, (size_t)region->bytes);
    }
    free(self->regions.items);
}
