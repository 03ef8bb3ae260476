/* What libFuzzer calls. FUZZ_TARGET in the environment names the target. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const fuzz_target *target = fuzz_targets;
    while (target->name && !text_equal(target->name, getenv("FUZZ_TARGET")))
        target++;
    if (!target->name)
        die("FUZZ_TARGET must name a folder of tests/fuzz/seeds");
    target->run((const char *)data, size);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    buffer changed = {0};
    const bool by_value = seed % 4 && mutate_json((const char *)data, size, seed, &changed) && changed.count <= room;
    if (by_value)
        memcpy(data, changed.items, changed.count);
    free(changed.items);
    return by_value ? changed.count : LLVMFuzzerMutate(data, size, room);
}
