#include "tests/unit/unit.h"

#include "compute/nvidia/gpu_peak.h"

static long teraflops(const char *name) {
    return (long)(gpu_peak_flops(name) / 1e12);
}

TEST(a_name_that_starts_another_keeps_its_own_rate) {
    assert_int_equal(teraflops("NVIDIA GeForce RTX 4070"), 58);
    assert_int_equal(teraflops("NVIDIA GeForce RTX 4070 Ti"), 80);
    assert_int_equal(teraflops("NVIDIA GeForce RTX 4070 Ti SUPER"), 88);
    assert_int_equal(teraflops("NVIDIA L4"), 121);
    assert_int_equal(teraflops("NVIDIA L40"), 181);
    assert_int_equal(teraflops("NVIDIA L40S"), 362);
    assert_int_equal(teraflops("NVIDIA A10"), 125);
    assert_int_equal(teraflops("NVIDIA A100-SXM4-80GB"), 312);
    assert_int_equal(teraflops("NVIDIA H20"), 148);
    assert_int_equal(teraflops("NVIDIA H200"), 989);
    assert_int_equal(teraflops("NVIDIA H200 NVL"), 835);
    assert_int_equal(teraflops("NVIDIA H100 80GB HBM3"), 989);
}

TEST(a_part_of_a_card_or_a_slower_variant_has_no_rate) {
    const char *names[] = {"NVIDIA GeForce RTX 4090 Laptop GPU",
                           "NVIDIA GeForce RTX 4090 D",
                           "NVIDIA RTX A1000",
                           "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
                           "NVIDIA A40-8Q",
                           ""};
    for (size_t i = 0; i < COUNT(names); i++)
        assert_true(gpu_peak_flops(names[i]) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_name_that_starts_another_keeps_its_own_rate),
        cmocka_unit_test(a_part_of_a_card_or_a_slower_variant_has_no_rate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
