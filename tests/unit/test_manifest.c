/* The manifest's parser: what it reads, what it writes back, and that no text upsets it. */
#include "unit.h"

#include "base/random.h"
#include "supervisor/manifest/manifest.h"

static const char sample[] = "# a comment\n"
                             "[run]\n"
                             "dir = runs/a#1   # another\n"
                             "model = \"x #y\"\n"
                             "\n"
                             "[loader]\n"
                             "command = filter --keep=\"a\" | more\n"
                             "batch =\n"
                             "[wiring]\n"
                             "loader -> trainer <-> averager\n"
                             "* -> logger";

static manifest parse(const char *text) {
    manifest parsed = {0};
    error err;
    assert_ok(manifest_parse(&parsed, "my.pipe", text, strlen(text), &err), &err);
    return parsed;
}

static size_t draw(uint64_t *key, size_t count) {
    *key = random_bits(*key, 0);
    return *key % count;
}

TEST(entries_stages_and_edges_keep_their_lines) {
    manifest parsed = parse(sample);
    assert_string_equal(manifest_value(&parsed, "run", "dir"), "runs/a#1");
    assert_string_equal(manifest_value(&parsed, "run", "model"), "x #y");
    assert_string_equal(manifest_value(&parsed, "loader", "command"), "filter --keep=\"a\" | more");
    assert_null(manifest_value(&parsed, "loader", "batch"));
    assert_string_equal(manifest_find(&parsed, "loader", "batch")->origin, "my.pipe:8");
    assert_int_equal(parsed.stages.count, 4);
    assert_int_equal(parsed.edges.count, 3);
    const manifest_edge *edges = parsed.edges.items;
    assert_true(!edges[0].both_ways && edges[1].both_ways);
    assert_string_equal(edges[1].from, "trainer");
    assert_string_equal(edges[1].to, "averager");
    assert_string_equal(edges[2].origin, "my.pipe:11");
    manifest_free(&parsed);
}

TEST(the_standard_wiring_applies_without_a_section) {
    manifest standard = parse(""), none = parse("[wiring]");
    assert_int_equal(standard.stages.count, 5);
    assert_int_equal(standard.edges.count, 4);
    assert_int_equal(none.edges.count, 0);
    manifest_free(&standard);
    manifest_free(&none);
}

TEST(no_break_spaces_count_as_spaces_up_to_the_value) {
    static const char text[] = "\u00a0[run]\u00a0\n\u00a0\n\u00a0 dir\u00a0=\u00a0a\u00a0b\n";
    manifest read = {0};
    error err;
    assert_ok(manifest_parse(&read, "a.pipe", text, strlen(text), &err), &err);
    assert_string_equal(manifest_value(&read, "run", "dir"), "a\u00a0b");
    manifest_free(&read);
}

TEST(an_override_is_taken_as_typed) {
    manifest parsed = parse(sample);
    error err;
    assert_ok(manifest_override(&parsed, "run.dir=a.b=c #d", &err), &err);
    assert_ok(manifest_override(&parsed, "run.model=", &err), &err);
    assert_string_equal(manifest_value(&parsed, "run", "dir"), "a.b=c #d");
    assert_true(manifest_find(&parsed, "run", "dir")->overridden);
    assert_null(manifest_value(&parsed, "run", "model"));
    assert_refused(manifest_override(&parsed, "lr=0.1", &err), &err, "expected an override");
    manifest_free(&parsed);
}

TEST(any_value_reads_back_as_it_was_written) {
    static const char alphabet[] = "a \t#\"=[%";
    for (uint64_t seed = 0; seed < 20000; seed++) {
        uint64_t key = seed;
        char value[8] = {0};
        for (size_t i = 0, size = draw(&key, sizeof value); i < size; i++)
            value[i] = alphabet[draw(&key, sizeof alphabet - 1)];
        buffer text = {0};
        buffer_print(&text, "[wiring]\n[run]\n");
        manifest_write_entry(&text, "key", value);
        manifest parsed = parse(text.items);
        assert_string_equal(manifest_find(&parsed, "run", "key")->value, value);
        manifest_free(&parsed);
        free(text.items);
    }
}

/* Returns the new size. */
static size_t mutate(char *text, size_t size, uint64_t *key) {
    static const char alphabet[] = "\n\n []#=\"<->*a\r\xff"; /* and its NUL */
    size_t at = draw(key, size), cut = 1 + draw(key, MIN(size - at, 12));
    if (draw(key, 2) || cut == size) {
        text[at] = alphabet[draw(key, sizeof alphabet)];
        return size;
    }
    memmove(text + at, text + at + cut, size - at - cut);
    return size - cut;
}

TEST(mutated_text_is_read_or_refused_with_its_line) {
    int accepted = 0;
    for (uint64_t seed = 0; seed < 20000; seed++) {
        uint64_t key = seed;
        char text[sizeof sample];
        size_t size = strlen(sample);
        memcpy(text, sample, sizeof sample);
        for (size_t left = 1 + draw(&key, 4); left; left--)
            size = mutate(text, size, &key);
        char *exact = memcpy(NEW_ARRAY(char, size), text, size); /* so that a read past the end is seen */
        manifest parsed = {0};
        error err;
        if (manifest_parse(&parsed, "my.pipe", exact, size, &err))
            accepted++;
        else
            assert_true(err.kind == ERR_INPUT && text_starts(err.text, "my.pipe:") &&
                        strspn(err.text + strlen("my.pipe:"), "123456789"));
        manifest_free(&parsed);
        free(exact);
    }
    assert_in_range(accepted, 1000, 19000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(entries_stages_and_edges_keep_their_lines),
        cmocka_unit_test(the_standard_wiring_applies_without_a_section),
        cmocka_unit_test(no_break_spaces_count_as_spaces_up_to_the_value),
        cmocka_unit_test(an_override_is_taken_as_typed),
        cmocka_unit_test(any_value_reads_back_as_it_was_written),
        cmocka_unit_test(mutated_text_is_read_or_refused_with_its_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
