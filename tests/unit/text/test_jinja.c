/* The Jinja subset: what it renders, what it refuses, and its bounds. tests/parity/test_chat.py compares it with Jinja.
 */
#include "tests/unit/unit.h"

#include "base/random.h"
#include "text/jinja/jinja.h"

static const char messages_text[] =
    "[{\"role\": \"user\", \"content\": \" Caf\\u00e9 <b>\\n\"},"
    " {\"role\": \"assistant\", \"content\": null, \"calls\": [{\"n\": 1.0, \"on\": true}]}]";

static bool render_bytes(const char *source, size_t size, jinja_output *out, error *err) {
    json_t *messages = json_loads(messages_text, 0, NULL);
    jinja_request request = {(jinja_variable[]){{"messages", messages}, {"tools", NULL}}, 2, messages, 86400 * 40};
    jinja_template *template;
    bool ok =
        jinja_parse((text_slice){source, size}, "mine", &template, err) && jinja_render(template, &request, out, err);
    jinja_free(template);
    json_decref(messages);
    return ok;
}

static bool render(const char *source, jinja_output *out, error *err) {
    return render_bytes(source, strlen(source), out, err);
}

static const char *const renderings[][2] = {
    {"", ""},
    {"a\r\n  {% if 1 %}\n b\n  {%+ endif +%}\n{# c #}\n {{- 1 -}} \n{{ 2 }}\n", "a\n b\n  \n12"},
    {"{% raw %}{{ x }}{% endraw %}{{ 'a' \"\\u00e9\\n\" }}", "{{ x }}a\xc3\xa9\n"},
    {"{{ -7 // 2, -7 % 3, 2 ** 3 ** 2, 1 / 4, 1e16, 'a' * 2 ~ 1, 1 < 2 != 3 }}",
     "(-4, 2, 64, 0.25, 1e+16, 'aa1', True)"},
    {"{{ messages[1] }}", "{'role': 'assistant', 'content': None, 'calls': [{'n': 1.0, 'on': True}]}"},
    {"{{ messages[0] | tojson }}", "{\"role\": \"user\", \"content\": \" Caf\xc3\xa9 <b>\\n\"}"},
    {"{{ messages[1].calls | tojson(indent=1, sort_keys=true) }}", "[\n {\n  \"n\": 1.0,\n  \"on\": true\n }\n]"},
    {"{{ messages[0].content.strip().split(' ')[0][::-1] | upper }}", "\xc3\x89"
                                                                      "FAC"},
    {"{{ 'a,b,c'.rsplit(',', 1), 'a b'.title().replace('', '.'), '{}={x}'.format(1, x=2) }}",
     "(['a,b', 'c'], '.A. .B.', '1=2')"},
    {"{{ messages | selectattr('role', 'ne', 'user') | map(attribute='calls.0.n') | join('+') }}", "1.0"},
    {"{{ [3, 1, 3] | unique | sort, {'b': 1, 'a': 2} | dictsort | first, [1, 2] | sum, '7' | int }}",
     "([1, 3], ('a', 2), 3, 7)"},
    {"{{ x is defined, tools is none, x | default('d'), messages[0].get('x'), 'a\nb' | indent(1) }}",
     "(False, True, 'd', None, 'a\\n b')"},
    {"{% for i in range(9) if i is odd %}{% if i == 3 %}{% continue %}{% elif i > 6 %}{% break %}{% endif %}"
     "{{ i }}:{{ loop.index }}/{{ loop.length }} {% endfor %}",
     "1:1/4 5:3/4 "},
    {"{% set n = namespace(sum=0) %}{% set v = 0 %}{% for k, v in {'a': 1, 'b': 2}.items() %}{% set n.sum = n.sum + v "
     "%}"
     "{% else %}empty{% endfor %}{{ n.sum }}{{ v }}",
     "30"},
    {"{% macro down(n, by=1) %}{{ n }}{{ down(n - by, by=by) if n }}{% endmacro %}{% set s %}{{ down(4, 2) }}{% endset "
     "%}"
     "{% filter trim %} {{ s }} {% endfilter %}",
     "420"},
    {"{% generation %}{{ strftime_now('%-d %b %Y') }}{% endgeneration %}{{ '<' + '>' | safe }}", "10 Feb 1970&lt;>"},
};

TEST(renders) {
    jinja_output out = {0};
    error err;
    for (size_t i = 0; i < COUNT(renderings); i++) {
        assert_ok(render(renderings[i][0], &out, &err), &err);
        assert_string_equal(out.text.items, renderings[i][1]);
    }
    jinja_output_free(&out);
}

static void assert_all_refused(const char *const cases[][2], size_t count) {
    jinja_output out = {0};
    error err;
    for (size_t i = 0; i < count; i++)
        assert_refused(render(cases[i][0], &out, &err), &err, cases[i][1]);
    jinja_output_free(&out);
}

TEST(refuses_by_name_and_line) {
    static const char *const cases[][2] = {
        {"a\n\n{% include 'other' %}", "mine, line 3: the tag `include` is not supported"},
        {"{{ 'a\n' }}{# \n #}{{ 1\n | wordwrap }}", "line 4: the filter `wordwrap` is not supported"},
        {"{{ 1 is filter }}", "the test `filter`"},
        {"{{ 'a'.zfill(2) }}", "the method `zfill` of a string"},
        {"{{ messages.append(1) }}", "the method `append` of a list"},
        {"{{ lipsum() }}", "the function `lipsum`"},
        {"{{ 1 | int(base=2) }}", "the argument `base` of `int`"},
        {"{{ '%s' % 1 }}", "formatting a string with `%`"},
        {"{{ range(*[1]) }}", "unpacking arguments"},
        {"{% for m in messages recursive %}{% endfor %}", "`recursive`"},
        {"\n{{ raise_exception('no ' ~ 1) }}", "line 2: the template says: no 1"},
        {"{{ messages[0].name.first }}", "`name` is undefined"},
        {"{{ 'a' + messages[1].content }}", "`+` cannot take a string and none"},
        {"\n{% if 1 %}\n\n", "line 2: `endif` is missing"},
        {"{% if 1 %}\n{% endfor %}", "line 2: expected `endif`, not `endfor`"},
        {"{% else %}", "`else` belongs to no block"},
        {"{{ 'open }}\n\n", "line 1: a string is not closed"},
        {"{{ 1 2 }}", "expected the end of the tag, not `2`"},
        {"\n\xff", "line 2: the text is not valid UTF-8"},
    };
    assert_all_refused(cases, COUNT(cases));
}

#define REPEATED(times, start, step) \
    "{% set n = namespace(v=" start ") %}{% for i in range(" times ") %}{% set n.v = " step " %}{% endfor %}"

TEST(bounds_what_a_template_may_take) {
    static const char *const cases[][2] = {
        {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deeper than"},
        {REPEATED("9999", "[]", "[n.v]") "{{ n.v | tojson }}", "deeper than"},
        {REPEATED("9999", "[]", "[n.v]") "{{ n.v == n.v }}", "deeper than"},
        {"{{ range(10 ** 9) }}", "a range has more than"},
        {"{% set s = 'a' * 99999 %}{% for i in s %}{% for j in s %}{{ s in s and '' }}{% endfor %}{% endfor %}",
         "steps"},
        {"{{ (['b'] * 9999) | select('in', 'a' * 99999) | list }}", "steps"},
        {"{{ ([[]] * 9999) | map('sort', attribute='a' * 99999) | list }}", "steps"},
        {"{{ (['a' * 99999] * 9999) | map(attribute=0) | list }}", "steps"},
        {REPEATED("99", "'a'", "n.v + n.v"), "grows beyond"},
        {"{% set s = 'a' * 99999 %}{% for i in s %}{{ s }}{% endfor %}", "grows beyond"},
        {"{{ 2 ** 63 }}", "beyond 64 bits"},
        {"{{ (-9223372036854775807 - 1) // -1 }}", "beyond 64 bits"},
    };
    assert_all_refused(cases, COUNT(cases));
}

TEST(bounds_nesting_in_the_source) {
    static const char *const parts[][3] = {{"{{ ", "(", "1"},    {"{{ ", "not ", "1"},       {"{{ ", "-", "1"},
                                           {"{{ 1", " + 1", ""}, {"", "{% if 1 %}", "{{ 1"}, {"{% set ", "(", "a"}};
    jinja_output out = {0};
    error err;
    for (size_t i = 0; i < COUNT(parts); i++) {
        buffer source = {0};
        for (int level = 0; level < 5000; level++)
            buffer_print(&source, "%s%s", level ? "" : parts[i][0], parts[i][1]);
        buffer_print(&source, "%s", parts[i][2]);
        for (int level = 0; level < 5000 && parts[i][1][0] == '('; level++)
            buffer_print(&source, ")");
        buffer_print(&source, "%s", text_starts(parts[i][0], "{%") ? " %}" : " }}");
        assert_refused(render(source.items, &out, &err), &err, "deeper than");
        free(source.items);
    }
    jinja_output_free(&out);
}

TEST(tells_which_pass_wrote_what) {
    jinja_output out = {0};
    error err;
    assert_ok(
        render("> {% for m in messages[::-1] %}{{ m.role }}{% if loop.first %}{% generation %}!{% endgeneration %}"
               "{% endif %}{% endfor %}",
               &out, &err),
        &err);
    const jinja_region expected[] = {{11, 12, 1, true}, {2, 12, 1, false}, {12, 16, 0, false}};
    assert_int_equal(out.regions.count, COUNT(expected));
    for (size_t i = 0; i < MIN(out.regions.count, COUNT(expected)); i++) {
        const jinja_region *found = &out.regions.items[i];
        assert_true(found->start == expected[i].start && found->end == expected[i].end &&
                    found->item == expected[i].item && found->generation == expected[i].generation);
    }
    jinja_output_free(&out);
}

/* Replaces a few bytes with a few from another template, or with any byte. */
static void mutate(buffer *source, uint64_t key) {
    const char *donor = renderings[1 + random_bits(key, 0) % (COUNT(renderings) - 1)][0];
    size_t from = random_bits(key, 1) % strlen(donor), added = random_bits(key, 2) % 12;
    size_t at = random_bits(key, 3) % (source->count + 1), removed = random_bits(key, 4) % 6;
    char stray = (char)random_bits(key, 5);
    buffer mutant = {0};
    buffer_append(&mutant, source->items, at);
    buffer_append(&mutant, added == 11 ? &stray : donor + from, added == 11 ? 1 : strnlen(donor + from, added));
    at = MIN(at + removed, source->count);
    buffer_append(&mutant, source->items + at, source->count - at);
    free(source->items);
    *source = mutant;
}

TEST(survives_mutated_templates) {
    enum { ROUNDS = 10000 };
    jinja_output out = {0};
    int rendered = 0;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        buffer source = {0};
        error err = {0};
        buffer_print(&source, "%s", renderings[round % COUNT(renderings)][0]);
        for (uint64_t i = 0; i <= round % 3; i++)
            mutate(&source, random_bits(round, i));
        if (render_bytes(source.items, source.count, &out, &err)) {
            assert_int_equal(text_valid_utf8(out.text.items, out.text.count), out.text.count);
            rendered++;
        } else {
            assert_true(err.kind == ERR_INPUT && text_starts(err.text, "mine, line "));
        }
        free(source.items);
    }
    assert_in_range(rendered, ROUNDS / 20, ROUNDS / 2);
    jinja_output_free(&out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(renders),
        cmocka_unit_test(refuses_by_name_and_line),
        cmocka_unit_test(bounds_what_a_template_may_take),
        cmocka_unit_test(bounds_nesting_in_the_source),
        cmocka_unit_test(tells_which_pass_wrote_what),
        cmocka_unit_test(survives_mutated_templates),
    };
    return cmocka_run_group_tests_name("jinja", tests, NULL, NULL);
}
