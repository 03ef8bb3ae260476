#include "unit.h"

#include <math.h>

#include "formats/run/checkpoint.h"
#include "formats/tensor_store.h"

TEST(every_16_bit_value_survives_and_ties_go_to_even) {
    for (dtype type = DTYPE_BF16; type <= DTYPE_F16; type++) {
        for (uint32_t bits = 0; bits < 0xffff; bits++) {
            uint16_t pair[] = {(uint16_t)bits, (uint16_t)(bits + 1)}, back[2];
            float wide[2];
            dtype_widen(type, pair, wide, 2);
            if (!isfinite(wide[0]) || !isfinite(wide[1]))
                continue;
            const float asked[] = {wide[0], (float)(((double)wide[0] + wide[1]) / 2)};
            dtype_narrow(type, asked, back, 2);
            assert_int_equal(back[0], bits);
            assert_int_equal(back[1], bits + bits % 2);
        }
    }
    uint16_t halves[5];
    dtype_narrow(DTYPE_F16, (const float[]){1, 65519, 65520, -0x1p-24F, NAN}, halves, 5);
    assert_memory_equal(halves, ((const uint16_t[]){0x3c00, 0x7bff, 0x7c00, 0x8001, 0x7e00}), sizeof halves);
}

static void write_piece(const char *folder, const char *name, const float *values, int64_t count, json_t *files) {
    json_t *tensors = json_build("[{ss s[I]}]", "name", "w", "shape", count);
    safetensors_writer writer;
    uint64_t hash;
    error err;
    assert_ok(safetensors_create(&writer, path_join(folder, name).text, tensors, DTYPE_F32, &err) &&
                  safetensors_append(&writer, values, count * 4, &err) && safetensors_finish(&writer, &hash, &err),
              &err);
    json_object_set_new(files, name, checkpoint_file_entry(writer.total_bytes, hash));
    json_decref(tensors);
}

static const float values[] = {0, 1, 2, 3, 4, 5};

/* One tensor of [2, 3], in pieces of 4 and 2 elements. */
static file_path write_checkpoint(void) {
    file_path folder = scratch_folder();
    json_t *index = json_build("{si s{} s{} s{s{ss s[ii] s[ss]}}}", "step", 7, "state", "files", "tensors", "w", "role",
                               "weight", "shape", 2, 3, "files", "a", "b");
    write_piece(folder.text, "a", values, 4, json_object_get(index, "files"));
    write_piece(folder.text, "b", values + 4, 2, json_object_get(index, "files"));
    error err;
    assert_ok(checkpoint_write_index(folder.text, index, &err), &err);
    json_decref(index);
    return folder;
}

/* Removes the folder. */
static void read_every_range(file_path folder) {
    tensor_store *store;
    error err;
    assert_ok(tensor_store_open(folder.text, &store, &err), &err);
    for (int64_t first = 0; first < 6; first++) {
        for (int64_t count = 1; first + count <= 6; count++) {
            float got[6];
            assert_ok(tensor_store_read(store, tensor_store_find(store, "w"), first, count, got, &err), &err);
            assert_memory_equal(got, values + first, (size_t)count * sizeof(float));
        }
    }
    tensor_store_free(store);
    folder_remove(folder.text);
}

TEST(any_range_is_read_across_pieces) {
    read_every_range(write_checkpoint());
}

static json_t *part(const char *file, int first, int count, int start, int length) {
    return json_build("{ss si si s[iii]}", "file", file, "first", first, "count", count, "piece", 3, start, length);
}

/* The same tensor, split by columns; the first two lie in two files. */
TEST(pieces_that_interleave_take_version_2) {
    file_path folder = scratch_folder();
    json_t *entry = json_build("{ss s[ii]}", "role", "weight", "shape", 2, 3),
           *index = json_build("{si s{} s{} s{so}}", "step", 7, "state", "files", "tensors", "w", entry),
           *parts = json_build("[ooo]", part("c", 0, 2, 2, 1), part("b", 3, 1, 0, 2), part("a", 0, 3, 0, 2));
    write_piece(folder.text, "a", (const float[]){0, 1, 3}, 3, json_object_get(index, "files"));
    write_piece(folder.text, "b", (const float[]){4}, 1, json_object_get(index, "files"));
    write_piece(folder.text, "c", (const float[]){2, 5}, 2, json_object_get(index, "files"));
    assert_true(checkpoint_place_parts(index, entry, parts));
    assert_int_equal(json_get_integer(index, "version", 1), 2);
    error err;
    assert_ok(checkpoint_write_index(folder.text, index, &err), &err);
    read_every_range(folder);
    json_decref(parts);
    json_decref(index);
}

/* Three sections of two elements, each shared between two files. */
TEST(pieces_may_have_sections) {
    file_path folder = scratch_folder();
    json_t *entry = json_build("{ss s[ii]}", "role", "weight", "shape", 2, 3),
           *index = json_build("{si s{} s{} s{so}}", "step", 7, "state", "files", "tensors", "w", entry),
           *parts = json_loads("[{\"file\": \"a\", \"first\": 0, \"count\": 3, \"piece\": [6, 0, 1, 2, 1, 4, 1]},"
                               " {\"file\": \"b\", \"first\": 0, \"count\": 3, \"piece\": [6, 1, 1, 3, 1, 5, 1]}]",
                               0, NULL);
    write_piece(folder.text, "a", (const float[]){0, 2, 4}, 3, json_object_get(index, "files"));
    write_piece(folder.text, "b", (const float[]){1, 3, 5}, 3, json_object_get(index, "files"));
    assert_true(checkpoint_place_parts(index, entry, parts));
    error err;
    assert_ok(checkpoint_write_index(folder.text, index, &err), &err);
    read_every_range(folder);
    json_decref(parts);
    json_decref(index);
}

/* Files of 4 and 2 elements for a tensor of [2, 3]. In every case the counts add up. */
TEST(an_index_whose_pieces_overlap_or_leave_a_gap_is_refused) {
    static const char *const cases[] = {
        "[[3, 0, 2, 0], [3, 1, 1, 0]]",                                     /* column 1 twice, and column 2 never */
        "[[6, 0, 6, 0], [6, 0, 6, 3]]",                                     /* element 3 twice */
        "[[6, 0, 6, 2], [6, 0, 6, 2]]",                                     /* the start is missing */
        "[[3, 0, 2, 0], [6, 0, 2, 0]]",                                     /* under two periods */
        "[[3, 0, 2, 0], [3, 2, 1, 1]]",                                     /* past the piece's end */
        "[[4, 0, 2, 0], [4, 1, 1, 0]]",                                     /* a period that does not divide it */
        "[[6, 0, 1, 2, 1, 4, 2, 0], [6, 1, 2, 0]]",                         /* a section that overlaps another piece */
        "[[6, 0, 1, 3, 1, 5, 2, 0], [6, 1, 2, 0]]",                         /* a section past the end */
        "[[3, 0, 2, 0]]",                                                   /* one file has no place */
        "[[3, 0, 2, 0], [3, 2, 1, 0], [3, 2, 1, 0]]",                       /* one place has no file */
        "[[0, 0, 0, 0], [0, 0, 0, 4]]",                                     /* no period */
        "[[3, 0, 9223372036854775807, 0], [3, -9223372036854775808, 1, 0]]" /* sums that would overflow */
    };
    file_path folder = write_checkpoint();
    json_t *index;
    tensor_store *store;
    error err;
    assert_ok(checkpoint_read_index(folder.text, &index, &err), &err);
    for (size_t i = 0; i < COUNT(cases); i++) {
        json_t *entry = json_object_get(json_object_get(index, "tensors"), "w");
        assert_int_equal(json_object_set_new(entry, "pieces", json_loads(cases[i], 0, NULL)), 0);
        assert_ok(checkpoint_write_index(folder.text, index, &err), &err);
        assert_refused(tensor_store_open(folder.text, &store, &err), &err, "the pieces of w overlap or leave a gap");
    }
    json_decref(index);
    folder_remove(folder.text);
}

TEST(parts_with_a_gap_or_an_overlap_are_refused) {
    json_t *entry = json_build("{s[ii]}", "shape", 2, 3), *parts;
    json_t *cases =
        json_build("[[] [o] [oo] [oo] [oo] [ooo]]", part("a", 0, 4, 0, 2), part("a", 0, 3, 0, 2), part("b", 0, 2, 2, 1),
                   part("a", 0, 4, 0, 2), part("b", 0, 2, 1, 1), part("a", 0, 4, 0, 3), part("b", 3, 2, 0, 3),
                   part("a", 0, 4, 0, 2), part("b", 0, 2, 2, 1), part("c", 0, 2, 2, 1));
    size_t index;
    json_array_foreach (cases, index, parts)
        assert_false(checkpoint_place_parts(entry, entry, parts));
    json_decref(cases);
    json_decref(entry);
}

static bool verifies(const char *folder) {
    json_t *index;
    error err;
    bool ok = checkpoint_read_index(folder, &index, &err) && checkpoint_verify(folder, index, &err);
    json_decref(index);
    return ok;
}

TEST(a_flip_of_any_byte_is_found) {
    static const char *const names[] = {"a", "b", "index.json"};
    file_path folder = write_checkpoint();
    error err;
    for (size_t i = 0; i < COUNT(names); i++) {
        file_path path = path_join(folder.text, names[i]);
        buffer content = {0};
        assert_ok(file_read(path.text, &content, &err), &err);
        for (size_t at = 0; at <= content.count; at++) { /* the last round restores the file */
            content.items[at] ^= 1;
            assert_ok(file_replace(path.text, content.items, content.count, false, &err), &err);
            assert_int_equal(verifies(folder.text), at == content.count);
            content.items[at] ^= 1;
        }
        free(content.items);
    }
    folder_remove(folder.text);
}

TEST(a_later_format_is_refused_but_not_called_damaged) {
    file_path folder = scratch_folder();
    static const char head[] = "{\n \"format\": \"gradpipe-checkpoint\",\n \"version\": 99";
    char *text = text_format("%s,\n \"index_xxh3\": \"%s\"\n}\n", head, hash_hex(hash_text(0, head)).text);
    json_t *index;
    error err;
    assert_ok(file_replace(path_join(folder.text, "index.json").text, text, strlen(text), false, &err), &err);
    assert_refused(checkpoint_read_index(folder.text, &index, &err), &err, "format version 99");
    assert_true(checkpoint_is_newer(folder.text));
    free(text);
    folder_remove(folder.text);
}

TEST(malformed_safetensors_are_refused) {
    static const struct {
        const char *header, *cause;
    } cases[] = {
        {"[]", "not a JSON object"},
        {"{\"w\": 1}", "w: "},
        {"{\"w\": {\"dtype\": \"F32\", \"shape\": [3], \"data_offsets\": [0, 8]}}", "disagree"},
        {"{\"w\": {\"dtype\": \"F32\", \"shape\": [-2], \"data_offsets\": [0, 8]}}", "disagree"},
        {"{\"w\": {\"dtype\": \"F32\", \"shape\": [4294967296, 4294967296], \"data_offsets\": [0, 0]}}", "disagree"},
        {"{\"w\": {\"dtype\": \"F32\", \"shape\": [1], \"data_offsets\": [4, 8]}}", "gap"},
        {"{\"w\": {\"dtype\": \"F32\", \"shape\": [1], \"data_offsets\": [0, 4]}}", "too long"},
        {"{\"w\": {\"dtype\": \"F32\", \"shape\": [3], \"data_offsets\": [0, 12]}}", "truncated"},
        {"{\"w\": {\"dtype\": \"U8\", \"shape\": [134217728, 268435456], \"data_offsets\": [0, 8]}}", "disagree"},
    };
    file_path folder = scratch_folder(), path = path_join(folder.text, "model.safetensors");
    for (size_t i = 0; i < COUNT(cases); i++) {
        buffer content = {0};
        buffer_append(&content, &(uint64_t){strlen(cases[i].header)}, 8);
        buffer_print(&content, "%s12345678", cases[i].header);
        safetensors_file file;
        error err;
        assert_ok(file_replace(path.text, content.items, content.count, false, &err), &err);
        assert_refused(safetensors_open(path.text, &file, &err), &err, cases[i].cause);
        free(content.items);
    }
    folder_remove(folder.text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_value_survives_and_ties_go_to_even),
        cmocka_unit_test(any_range_is_read_across_pieces),
        cmocka_unit_test(pieces_that_interleave_take_version_2),
        cmocka_unit_test(pieces_may_have_sections),
        cmocka_unit_test(an_index_whose_pieces_overlap_or_leave_a_gap_is_refused),
        cmocka_unit_test(parts_with_a_gap_or_an_overlap_are_refused),
        cmocka_unit_test(a_flip_of_any_byte_is_found),
        cmocka_unit_test(a_later_format_is_refused_but_not_called_damaged),
        cmocka_unit_test(malformed_safetensors_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
