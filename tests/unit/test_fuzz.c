/* Gives each fuzz target its seeds, and a fixed series of changes to each. The targets' own checks judge. */
#include "unit.h"

#include "base/hash.h"
#include "base/random.h"
#include "tests/fuzz/fuzz.h"

enum { MUTANTS = 60 };

/* From memory of just that size, so that the sanitizer sees a read past the end. */
static void run_on_copy(const fuzz_target *target, const buffer *input) {
    char *copy = memcpy(NEW_ARRAY(char, input->count), input->items, input->count);
    target->run(copy, input->count);
    free(copy);
}

static void replay_seed(const fuzz_target *target, const char *path) {
    buffer seed = {0}, mutant = {0};
    error err;
    assert_ok(file_read(path, &seed, &err), &err);
    run_on_copy(target, &seed);
    for (uint64_t round = 0; round < MUTANTS; round++) {
        const uint64_t key = random_bits(hash_text(0, path), round);
        mutant.count = 0;
        if (round % 4 == 0 || !mutate_json(seed.items, seed.count, key, &mutant))
            mutate_bytes(seed.items, seed.count, key, &mutant);
        run_on_copy(target, &mutant);
    }
    free(seed.items);
    free(mutant.items);
}

TEST(every_target_takes_its_seeds_and_their_mutants) {
    for (const fuzz_target *target = fuzz_targets; target->name; target++) {
        const file_path folder = path_join("tests/fuzz/seeds", target->name);
        text_list names = {0};
        error err;
        assert_ok(folder_list(folder.text, &names, &err), &err);
        assert_true(names.count > 0);
        EACH (name, &names) {
            print_message("%s/%s\n", folder.text, *name);
            replay_seed(target, path_join(folder.text, *name).text);
        }
        text_list_free(&names);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_target_takes_its_seeds_and_their_mutants)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
