/* A seeded property: tensors of any shapes that one layout saves are loaded whole and unchanged by any other. */
#include "unit.h"

#include "base/random.h"
#include "nn/store/weights.h"

enum { MOST_RANKS = 4, EVERY_RANK = 12 /* which any number of ranks divides */ };

typedef struct {
    int tensor_ranks, replicas, zero;
    offload_level offload;
} layout;

static int draw(uint64_t *key, int count) {
    *key = random_bits(*key, 0);
    return (int)(*key % (uint64_t)count);
}

static layout random_layout(uint64_t *key) {
    layout drawn = {.tensor_ranks = 1 + draw(key, MOST_RANKS)};
    drawn.replicas = 1 + draw(key, 5);
    drawn.zero = drawn.replicas > 1 ? draw(key, 4) : 0;
    drawn.offload = draw(key, 3);
    return drawn;
}

static void add_parameter(parameter_store *store, parameter_group *group, uint64_t *key) {
    parameter_split split = {.axis = draw(key, 3)};
    split.sections = split.axis == SPLIT_NONE ? 1 : 1 + draw(key, 3);
    const bool is_vector = split.axis != SPLIT_COLUMNS && draw(key, 3) == 0;
    const int64_t columns = is_vector ? 0 : split.sections * (MOST_RANKS + draw(key, 20));
    parameter *added = parameters_add_split(store, group, columns, split);
    for (int views = 1 + draw(key, 3); views > 0; views--)
        parameters_add_view(store, added, split.sections * (MOST_RANKS + draw(key, 20)), INIT_ZEROS, "t%zu",
                            store->views.count);
    if (split.axis != SPLIT_ROWS || split.sections > 1)
        return;
    row_sections sections;
    int64_t rows = 0;
    for (int i = 0; i < UNEQUAL_SECTIONS; i++)
        rows += sections.rows[i] = (int64_t)EVERY_RANK * (1 + draw(key, 3));
    parameters_cut_view(store, parameters_add_view(store, added, rows, INIT_ZEROS, "t%zu", store->views.count),
                        sections);
}

/* The same tensors for the same key, as one process of the layout holds them. */
static parameter_store random_store(device *on, uint64_t key, layout of, int process) {
    parameter_store store = {on,
                             {process % of.tensor_ranks, of.tensor_ranks},
                             .sharding = {{process / of.tensor_ranks, of.replicas}, of.zero, .offload = of.offload}};
    for (int groups = 1 + draw(&key, 3); groups > 0; groups--) {
        parameter_group *group = parameters_add_group(&store);
        for (int members = 1 + draw(&key, 3); members > 0; members--)
            add_parameter(&store, group, &key);
    }
    parameters_place(&store, (frozen_home){0});
    EACH (group, &store.groups)
        EACH_FLAT_BUFFER (flat, *group)
            flat->formats[SLOT_RULE] = (slot_format){"exp_avg", DTYPE_F32};
    parameters_allocate_state(&store);
    return store;
}

/* Each element's value is its place in the file. Returns their number. */
static int64_t write_numbered(const parameter_store *whole, const char *folder) {
    json_t *tensors = json_array();
    int64_t total = 0;
    EACH (view, &whole->views) {
        json_array_append_new(tensors, json_build("{ss so}", "name", view->name, "shape", view_shape(view)));
        total += view_whole_elements(view);
    }
    float *values = NEW_ARRAY(float, total);
    for (int64_t i = 0; i < total; i++)
        values[i] = (float)i;
    safetensors_writer writer;
    error err;
    assert_ok(safetensors_create(&writer, path_join(folder, "model.safetensors").text, tensors, DTYPE_F32, &err) &&
                  safetensors_append(&writer, values, total * 4, &err) &&
                  safetensors_finish(&writer, &(uint64_t){0}, &err),
              &err);
    free(values);
    json_decref(tensors);
    return total;
}

/* What the process would send to the checkpointer must be what belongs in that place. */
static void assert_saves_in_place(const parameter_store *store, state_slot which, int *times_saved) {
    int64_t start = 0;
    EACH (view, &store->views) {
        const element_range own = view_own(store, view);
        float *values = NEW_ARRAY(float, own.count);
        if (own.count)
            view_fetch(store, STREAM_MAIN, view, which, own.first, own.count, values);
        for (int64_t i = 0; i < own.count; i++) {
            const int64_t place = start + piece_index(&view->piece, own.first + i);
            assert_true(values[i] == (float)place);
            times_saved[place]++;
        }
        start += view_whole_elements(view);
        free(values);
    }
}

/* Returns the hash of the weights. */
static uint64_t load_and_save(device *on, uint64_t key, layout of, const tensor_store *files, int64_t total) {
    static const state_slot state_slots[] = {SLOT_WEIGHTS, SLOT_RULE};
    int *times_saved = NEW_ARRAY(int, total);
    uint64_t hash = 0;
    error err;
    for (int process = 0; process < of.tensor_ranks * of.replicas; process++) {
        parameter_store store = random_store(on, key, of, process);
        for (size_t i = 0; i < COUNT(state_slots); i++) {
            EACH (view, &store.views)
                assert_ok(
                    weights_read_view(&store, view, state_slots[i], files, tensor_store_find(files, view->name), &err),
                    &err);
            assert_saves_in_place(&store, state_slots[i], times_saved);
        }
        hash += parameters_hash(&store);
        parameters_free(&store);
    }
    for (int64_t i = 0; i < total; i++)
        assert_int_equal(times_saved[i], COUNT(state_slots));
    free(times_saved);
    return hash;
}

TEST(any_layout_saves_each_element_once_and_as_it_was_loaded) {
    const layout alone = {1, .replicas = 1};
    const file_path folder = scratch_folder();
    device *on;
    error err;
    assert_ok(device_open((device_settings){"ref", .threads = 1}, &on, &err), &err);
    for (uint64_t seed = 0; seed < 25; seed++) {
        parameter_store whole = random_store(on, seed, alone, 0);
        const int64_t total = write_numbered(&whole, folder.text);
        tensor_store *files;
        assert_ok(tensor_store_open(folder.text, &files, &err), &err);
        const uint64_t hash = load_and_save(on, seed, alone, files, total);
        for (uint64_t round = 0, key = ~seed; round < 4; round++)
            assert_int_equal(load_and_save(on, seed, random_layout(&key), files, total), hash);
        tensor_store_free(files);
        parameters_free(&whole);
    }
    device_free(on);
    folder_remove(folder.text);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_layout_saves_each_element_once_and_as_it_was_loaded)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
