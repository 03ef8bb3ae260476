/* The two 8-bit types of an optimizer's state. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/random.h"
#include "formats/dtype.h"
#include "formats/dynamic8.h"

TEST(the_levels_are_those_of_the_dynamic_map) {
    for (int is_signed = 0; is_signed < 2; is_signed++) {
        const int zero = is_signed ? DYNAMIC8_SIGNED_ZERO : 0;
        int code = zero + 1;
        for (int decade = 0; decade < 7; decade++) {
            for (int part = 0, parts = (2 - is_signed) << decade; part < parts; part++, code++) {
                const double level = (0.1 + 0.9 * (part + 0.5) / parts) * pow(10, decade - 6);
                assert_true(fabs(dynamic8_level(is_signed, code) / level - 1) < 5e-7);
                assert_true(!is_signed || dynamic8_level(true, 2 * zero - code) == -dynamic8_level(true, code));
            }
        }
        assert_int_equal(code, UINT8_MAX);
        assert_true(dynamic8_level(is_signed, zero) == 0 && dynamic8_level(is_signed, code) == 1);
    }
}

TEST(a_value_gets_the_nearest_level) {
    for (int is_signed = 0; is_signed < 2; is_signed++) {
        for (int code = 0; code < UINT8_MAX; code++) {
            const float low = dynamic8_level(is_signed, code), gap = dynamic8_level(is_signed, code + 1) - low;
            for (int percent = 0; percent <= 100; percent++)
                if (percent != 50)
                    assert_int_equal(dynamic8_code(is_signed, 3 * (low + gap * (float)percent / 100), 3),
                                     code + (percent > 50));
        }
    }
    assert_int_equal(dynamic8_code(true, -1, 1), 0);
}

TEST(narrowing_what_was_widened_gives_the_same_bytes) {
    for (uint64_t seed = 0; seed < 2000; seed++) {
        const dtype type = seed % 2 ? DTYPE_DYNAMIC8 : DTYPE_UDYNAMIC8;
        float values[DYNAMIC8_BLOCK];
        random_normals(seed, 0, DYNAMIC8_BLOCK, ldexpf(1, (int)(seed / 2 % 250) - 140), values);
        for (int i = 0; i < DYNAMIC8_BLOCK; i++)
            values[i] = ldexpf(type == DTYPE_DYNAMIC8 ? values[i] : fabsf(values[i]), -(i % 26));
        if (seed % 6 == 1) /* the greatest magnitude may have both signs */
            for (int i = 0; i < DYNAMIC8_BLOCK; i += 2)
                values[i + 1] = -values[i];
        dynamic8_block first, second;
        dtype_narrow(type, values, &first, DYNAMIC8_BLOCK);
        dtype_widen(type, &first, values, DYNAMIC8_BLOCK);
        dtype_narrow(type, values, &second, DYNAMIC8_BLOCK);
        assert_memory_equal(&first, &second, sizeof first);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_levels_are_those_of_the_dynamic_map),
        cmocka_unit_test(a_value_gets_the_nearest_level),
        cmocka_unit_test(narrowing_what_was_widened_gives_the_same_bytes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
