#include "unit.h"

#include <math.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/decoder.h"
#include "base/json.h"
#include "base/options.h"
#include "base/random.h"
#include "base/system/control_group.h"

typedef struct {
    int64_t count;
    double rate;
    bool flag;
    int kind;
    number_list pair;
    step_amount amount;
    interval every;
    double limit;
    const char *name;
    text_list names;
} sample;

#define AT(field) OPTION_AT(sample, field)
static const option options[] = {
    {"count", AT(count), .fallback = "auto", .min = 1, .max = 1e6, .word = "auto"},
    {"rate", AT(rate), .fallback = "3e-4"},
    {"flag", AT(flag), .fallback = "false"},
    {"kind", AT(kind), .fallback = "b", .choices = "a|b"},
    {"pair", AT(pair), .max = 1, .form = "A,B"},
    {"amount", AT(amount)},
    {"every", AT(every), .fallback = "never"},
    {0},
};

static bool parse(const char *line, sample *out, json_t **values, error *err) {
    text_list words = text_split(line, ';');
    bool ok =
        options_parse((const option_group[]){{options, out}, {0}}, (int)words.count, words.items, NULL, values, err);
    text_list_free(&words);
    return ok;
}

TEST(options_have_one_canonical_spelling) {
    sample read = {0};
    json_t *values;
    error err;
    assert_ok(
        parse("--count=1e3;--flag;--kind;A;--pair=.50 , 1;--amount=2.0%;--every=1.5m;--rate=", &read, &values, &err),
        &err);
    assert_true(read.count == 1000 && read.rate == 3e-4 && read.flag && read.kind == 0 && read.pair.items[0] == 0.5);
    assert_true(read.amount.percent && read.every.unit == EVERY_SECONDS && read.every.length == 90);
    buffer text = {0};
    json_append(&text, values, 0);
    assert_string_equal(text.items, "{\"count\":\"1000\",\"rate\":\"0.0003\",\"flag\":\"true\",\"kind\":\"a\",\"pair\":"
                                    "\"0.5,1\",\"amount\":\"2%\",\"every\":\"1.5m\"}");
    free(text.items);
    json_decref(values);
}

static const option unset_options[] = {{"count", AT(count)},
                                       {"limit", AT(limit)},
                                       {"name", AT(name)},
                                       {"names", AT(names)},
                                       {"pair", AT(pair), .form = "A,B"},
                                       {"amount", AT(amount)},
                                       {"every", AT(every)},
                                       {0}};

static void parse_over_garbage(int count, char **arguments, sample *out) {
    memset(out, 0x55, sizeof *out);
    error err;
    assert_ok(options_parse((const option_group[]){{unset_options, out}, {0}}, count, arguments, NULL, NULL, &err),
              &err);
}

TEST(an_unset_option_keeps_nothing_that_its_field_held) {
    char *arguments[] = {"--count=1", "--limit=0", "--name=a", "--names=a,b", "--pair=1,2", "--amount=3%", "--every=4",
                         "--count=",  "--limit=",  "--name=",  "--names=",    "--pair=",    "--amount=",   "--every="};
    sample read;
    for (size_t count = 0; count <= COUNT(arguments); count += COUNT(arguments)) {
        parse_over_garbage((int)count, arguments, &read);
        assert_true(read.count == OPTION_UNSET && read.limit == OPTION_UNSET && !read.name && !read.names.count);
        assert_true(!read.pair.count && read.amount.value == 0 && read.every.unit == EVERY_NEVER);
        for (const option *row = unset_options; row->name; row++)
            assert_false(option_is_changed(row, &read));
    }
    parse_over_garbage(COUNT(arguments) / 2, arguments, &read);
    for (const option *row = unset_options; row->name; row++)
        assert_true(option_is_changed(row, &read));
    text_list_free(&read.names);
}

TEST(bad_values_are_refused_by_key) {
    static const char *const bad[] = {
        "count=0",    "count=1.5",   "count=2e6",  "count=0x10", "count=1,000",  "rate=-1",    "rate=nan",
        "rate=1e999", "rate=0,1",    "flag=maybe", "kind=c",     "pair=0.5",     "pair=0,0,0", "pair=0,2",
        "amount=1.5", "amount=101%", "every=0",    "every=1.5",  "every=5weeks", "every=-1s",  "every=1e308d"};
    for (size_t i = 0; i < COUNT(bad); i++) {
        sample read = {0};
        error err;
        assert_refused(parse(path_format("--%s", bad[i]).text, &read, NULL, &err), &err, strchr(bad[i], '=') + 1);
        assert_true(*err.key && text_starts(bad[i], err.key));
    }
    error err;
    assert_refused(parse("--rat=1", &(sample){0}, NULL, &err), &err, "did you mean --rate?");
}

TEST(reals_are_written_short_and_exact) {
    json_t *value = json_build("[f f f f o s I]", 0.1, 1.0, 1e-8, 0.1 + 0.2, json_figure(NAN),
                               "0.10000000000000001 \\\"", INT64_MAX);
    buffer text = {0};
    json_append(&text, value, 0);
    assert_string_equal(
        text.items, "[0.1,1.0,1e-08,0.30000000000000004,null,\"0.10000000000000001 \\\\\\\"\",9223372036854775807]");
    free(text.items);
    json_decref(value);
}

TEST(printable_text_has_no_controls) {
    static const char raw[] = "caf\xc3\xa9\x1b[2J\xc2\x9b\xff\n";
    char *shown = text_printable(raw, sizeof raw - 1, false);
    assert_string_equal(shown, "caf\xc3\xa9\\x1b[2J\\xc2\\x9b\\xff\\x0a");
    free(shown);
}

TEST(decoding_does_not_depend_on_the_pieces) {
    buffer wide = {0}, expected = {0};
    buffer_append(&wide, "\xff\xfe", 2);
    for (int i = 0; i < 9000; i++) {
        buffer_append(&wide, "a\0\x3d\xd8\x00\xde\r\0\n\0", 10);
        buffer_print(&expected, "a\xf0\x9f\x98\x80\n");
    }
    for (size_t piece = 1; piece <= 7; piece += 2) {
        text_decoder decoder = {0};
        buffer out = {0};
        error err;
        for (size_t at = 0; at < wide.count; at += piece)
            assert_ok(text_decode(&decoder, wide.items + at, MIN(piece, wide.count - at), at + piece >= wide.count,
                                  &out, &err),
                      &err);
        assert_string_equal(out.items, expected.items);
        text_decoder_free(&decoder);
        free(out.items);
    }
    free(wide.items);
    free(expected.items);
}

TEST(normals_are_normal_and_can_be_drawn_in_any_pieces) {
    enum { TOTAL = 200001 };
    float *whole = NEW_ARRAY(float, TOTAL), part[5];
    random_normals(9, 0, TOTAL, 2, whole);
    random_normals(9, 101, 5, 2, part);
    assert_memory_equal(part, whole + 101, sizeof part);
    double moments[5] = {0};
    for (int i = 0; i < TOTAL; i++)
        for (int power = 1; power <= 4; power++)
            moments[power] += pow(whole[i] / 2, power) / TOTAL;
    assert_true(fabs(moments[1]) < 0.01 && fabs(moments[2] - 1) < 0.01 && fabs(moments[3]) < 0.03 &&
                fabs(moments[4] - 3) < 0.08);
    free(whole);
}

/* A run that is resumed by a later release must see the same rows. */
TEST(random_numbers_never_change) {
    assert_int_equal(random_bits(0, 0), 0xe220a8397b1dcdafU); /* SplitMix64's first */
    assert_int_equal(random_permute(random_key(1, "order"), 5, 1000003), 79945);
}

static void put(const file_path *base, const char *name, const char *text) {
    const file_path path = path_join(base->text, name);
    error err;
    assert_ok(folder_make(path_folder(path.text).text, &err) &&
                  file_replace(path.text, text, strlen(text), false, &err),
              &err);
}

static void assert_limit(const file_path *base, const char *membership, int64_t total_bytes, int64_t left_bytes) {
    put(base, "membership", membership);
    const memory_limit limit = memory_limit_read(path_join(base->text, "membership").text, base->text);
    assert_int_equal(limit.total_bytes, total_bytes);
    assert_int_equal(limit.left_bytes, left_bytes);
}

TEST(the_tightest_control_group_limits_memory) {
    const file_path base = scratch_folder();
    put(&base, "job/step/memory.max", "max\n");
    assert_limit(&base, "0::/job/step\n", INT64_MAX, INT64_MAX);
    put(&base, "job/memory.max", "1000\n"); /* as Slurm sets it */
    put(&base, "job/memory.stat", "anon 300\nfile 500\nanon_thp 7\nshmem 50\n");
    assert_limit(&base, "0::/job/step\n", 1000, 650);
    put(&base, "memory.max", "900\n"); /* as a container sees it */
    assert_limit(&base, "0::/job/step\n", 900, 650);
    assert_limit(&base, "0::/\n", 900, 900);
    put(&base, "memory/memory.limit_in_bytes", "9223372036854771712\n");
    put(&base, "memory/job/memory.limit_in_bytes", "800\n");
    put(&base, "memory/job/memory.stat", "rss 1\ntotal_rss 200\ntotal_shmem 100\n");
    assert_limit(&base, "5:cpu:/other\n4:memory:/job/step\n", 800, 500);
    assert_limit(&base, "4:memory:/\n", INT64_MAX, INT64_MAX);
    folder_remove(base.text);
}

static void assert_cores(const file_path *base, const char *membership, int64_t cores) {
    put(base, "membership", membership);
    assert_int_equal(core_limit_read(path_join(base->text, "membership").text, base->text), cores);
}

TEST(the_tightest_control_group_limits_cores) {
    const file_path base = scratch_folder();
    put(&base, "pod/box/cpu.max", "max 100000\n");
    assert_cores(&base, "0::/pod/box\n", INT64_MAX);
    put(&base, "pod/cpu.max", "250000 100000\n");
    assert_cores(&base, "0::/pod/box\n", 3);
    put(&base, "cpu.max", "100000 50000\n"); /* as a container sees it */
    assert_cores(&base, "0::/pod/box\n", 2);
    put(&base, "cpu/cpu.cfs_quota_us", "-1\n");
    put(&base, "cpu/cpu.cfs_period_us", "100000\n");
    put(&base, "cpu/job/cpu.cfs_quota_us", "400000\n");
    put(&base, "cpu/job/cpu.cfs_period_us", "100000\n");
    assert_cores(&base, "4:cpu,cpuacct:/job/step\n", 4);
    assert_cores(&base, "5:cpuset:/job\n4:cpu,cpuacct:/\n", INT64_MAX);
    folder_remove(base.text);
}

static void json_without_memory_ends_any_program(void **state) {
    (void)state;
    json_decref(json_text("links the module"));
    json_malloc_t json_allocate;
    json_get_alloc_funcs(&json_allocate, NULL);
    const pid_t child = fork();
    if (child == 0) {
        close(STDERR_FILENO);
        free(json_allocate(SIZE_MAX / 2));
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) == 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(options_have_one_canonical_spelling),
        cmocka_unit_test(an_unset_option_keeps_nothing_that_its_field_held),
        cmocka_unit_test(bad_values_are_refused_by_key),
        cmocka_unit_test(reals_are_written_short_and_exact),
        cmocka_unit_test(printable_text_has_no_controls),
        cmocka_unit_test(decoding_does_not_depend_on_the_pieces),
        cmocka_unit_test(normals_are_normal_and_can_be_drawn_in_any_pieces),
        cmocka_unit_test(random_numbers_never_change),
        cmocka_unit_test(the_tightest_control_group_limits_memory),
        cmocka_unit_test(the_tightest_control_group_limits_cores),
        cmocka_unit_test(json_without_memory_ends_any_program),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
