/* The parts of remote blocks that need no network: routes, placement, packing, and a server's queue. */
#include "unit.h"

#include <math.h>

#include "base/random.h"
#include "remote/directory.h"
#include "stages/server/queue.h"
#include "stages/server/rate_limit.h"
#include "stages/server/unacked_replies.h"

#define HOLDERS(...) (&(holder_list){(holder[]){__VA_ARGS__}, COUNT(((holder[]){__VA_ARGS__})), 0})

static void assert_route(const holder_list *holders, layer_range wanted, bool in_one_hop, const char *expected) {
    const route hops = route_plan(holders, wanted, 100, in_one_hop);
    buffer text = {0};
    buffer_print(&text, "%s", "");
    EACH (each, &hops)
        buffer_print(&text, "%s%c %s", text.count ? ", " : "", (int)('a' + each->holder),
                     layers_text(each->layers).text);
    assert_string_equal(text.items, expected);
    free(text.items);
    free(hops.items);
}

TEST(a_route_is_the_quickest_way) {
    const layer_range all = {0, 6};
    assert_route(HOLDERS({{4, 6}, 1e3, 0}, {{0, 2}, 1e3, 0}, {{2, 4}, 1e3, 0}), all, false, "b 0:2, c 2:4, a 4:6");
    assert_route(HOLDERS({{0, 2}, 1e3, 0}, {{3, 6}, 1e3, 0}), all, false, "");
    assert_route(&(holder_list){0}, all, false, "");
    assert_route(HOLDERS({{0, 3}, 1e3, 0}, {{3, 6}, 1e3, 0}, {{0, 6}, 1e3, 0}), all, false, "c 0:6");
    assert_route(HOLDERS({{0, 6}, 1e3, 0}, {{2, 4}, 1e5, 0}), all, false, "a 0:2, b 2:4, a 4:6");
    assert_route(HOLDERS({{0, 6}, 1e3, 0.1}, {{2, 4}, 1e5, 0.1}), all, false, "a 0:6");
    assert_route(HOLDERS({{0, 6}, 1e3, 1}, {{0, 6}, 5e2, 0}), all, false, "b 0:6");
    assert_route(HOLDERS({{0, 4}, 1e3, 0}, {{2, 6}, 2e3, 0}), (layer_range){1, 5}, false, "a 1:2, b 2:5");
}

TEST(backward_takes_one_hop_if_it_can) {
    assert_route(HOLDERS({{0, 6}, 1e3, 0}, {{2, 4}, 1e5, 0}), (layer_range){1, 5}, true, "a 1:5");
    assert_route(HOLDERS({{0, 3}, 1e3, 0}, {{3, 6}, 1e3, 0}), (layer_range){1, 5}, true, "a 1:3, b 3:5");
}

static double seconds_of(const holder *by, layer_range layers) {
    return 1e-3 + by->delay_seconds + 100 * (double)layer_count(layers) / by->speed;
}

/* By trying every cut. */
static double least_seconds(const holder_list *holders, layer_range wanted) {
    double least = wanted.first == wanted.end ? 0 : INFINITY;
    EACH (each, holders)
        for (layer_range hop_layers = {wanted.first, wanted.first + 1};
             hop_layers.end <= wanted.end && layers_cover(each->layers, hop_layers); hop_layers.end++)
            least = fmin(least, seconds_of(each, hop_layers) +
                                    least_seconds(holders, (layer_range){hop_layers.end, wanted.end}));
    return least;
}

TEST(routes_match_an_exhaustive_search) {
    int found = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        holder drawn[5];
        for (uint64_t i = 0; i < COUNT(drawn); i++) {
            const uint64_t key = random_bits(seed, i);
            const int64_t first = MAX((int64_t)(random_bits(key, 0) % 9) - 2, 0),
                          end = first + 1 + (int64_t)(random_bits(key, 1) % 5);
            drawn[i] = (holder){{first, end}, 100 + 1e4 * random_uniform(key, 2), 0.05 * random_uniform(key, 3)};
        }
        const holder_list holders = {drawn, COUNT(drawn), 0};
        const route hops = route_plan(&holders, (layer_range){0, 7}, 100, false);
        const double least = least_seconds(&holders, (layer_range){0, 7});
        double seconds = 0;
        int64_t reached = 0;
        EACH (each, &hops) {
            assert_true(each->layers.first == reached && layers_cover(drawn[each->holder].layers, each->layers));
            seconds += seconds_of(&drawn[each->holder], each->layers);
            reached = each->layers.end;
        }
        char *gaps = route_gaps(&holders, 7);
        assert_true(isfinite(least) ? reached == 7 && fabs(seconds - least) < 1e-9 && !gaps : !hops.count && gaps);
        found += reached == 7;
        free(gaps);
        free(hops.items);
    }
    assert_in_range(found, 50, 250);
}

TEST(gaps_are_named) {
    char *gaps = route_gaps(HOLDERS({{2, 5}, 1, 0}, {{3, 4}, 1, 0}, {{6, 7}, 0, 0}), 9);
    assert_string_equal(gaps, "0:2, 5:6, 7:9");
    free(gaps);
}

static void assert_placed(const holder_list *holders, int64_t count, const char *expected) {
    assert_string_equal(layers_text(route_weakest(holders, 8, count)).text, expected);
}

TEST(a_server_goes_where_the_throughput_is_least) {
    assert_placed(&(holder_list){0}, 3, "0:3");
    assert_placed(HOLDERS({{0, 3}, 10, 0}), 3, "3:6");
    assert_placed(HOLDERS({{0, 3}, 10, 0}, {{3, 6}, 10, 0}), 3, "5:8");
    assert_placed(HOLDERS({{0, 4}, 10, 0}, {{4, 8}, 5, 0}), 2, "4:6");
    assert_placed(HOLDERS({{0, 2}, 10, 0}, {{2, 8}, 20, 0}), 2, "2:4");               /* a long span is a slow one */
    assert_placed(HOLDERS({{0, 4}, 1, 0}, {{5, 8}, 1e6, 0}), 2, "3:5");               /* a gap comes before all else */
    assert_placed(HOLDERS({{0, 4}, 0, 0}, {{4, 8}, 9, 0}, {{0, 4}, 5, 0}), 4, "4:8"); /* one that loads counts */
    assert_placed(HOLDERS({{0, 8}, 1, 0}), 8, "0:8");
}

TEST(fp16_keeps_what_lies_outside_its_range) {
    device *on;
    error err;
    assert_ok(device_open((device_settings){.table = "ref"}, &on, &err), &err);
    const float sizes[] = {1e-30F, 1e-9F, 1, 1e9F, 1e30F, 0};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        float values[3] = {sizes[i], -0.3F * sizes[i], 1e-4F * sizes[i]}, back[3], sums[3] = {0}, packed[3];
        call_pack((device_array){on, values, DTYPE_F32, 3}, DTYPE_F16, (char *)packed);
        call_unpack((char *)packed, DTYPE_F16, (device_array){on, back, DTYPE_F32, 3});
        call_accumulate((char *)packed, DTYPE_F16, 3, 2, sums);
        for (size_t at = 0; at < COUNT(values); at++)
            assert_true(fabsf(back[at] - values[at]) <= 0x1p-11F * fabsf(values[at]) && sums[at] == 2 * back[at]);
    }
    float broken[2] = {INFINITY, NAN}, packed[2];
    call_pack((device_array){on, broken, DTYPE_F32, 2}, DTYPE_F16, (char *)packed);
    call_unpack((char *)packed, DTYPE_F16, (device_array){on, broken, DTYPE_F32, 2});
    assert_true(isinf(broken[0]) && isnan(broken[1]));
    device_free(on);
}

TEST(an_impossible_card_is_refused) {
    const server_card sound = {7,  SERVER_SERVING, {1, 3},     64, 8, precision_of(PRECISION_BF16), 0,
                               10, {"abc"},        .window = 1};
    const char *const faults[] = {"{\"first\": -1}",   "{\"end\": 1}",          "{\"end\": 99999}",
                                  "{\"speed\": 0}",    "{\"speed\": null}",     "{\"window\": 0}",
                                  "{\"state\": \"\"}", "{\"precision\": \"\"}", "{\"backlog_seconds\": -1}",
                                  "{\"id\": 0}",       "{\"held\": -1}"};
    for (size_t i = 0; i < COUNT(faults); i++) {
        json_t *message = card_describe(&sound);
        server_card read;
        error err;
        assert_ok(card_read(message, &read, &err), &err);
        json_object_update_new(message, json_loads(faults[i], 0, NULL));
        assert_refused(card_read(message, &read, &err), &err, "its card");
        json_decref(message);
    }
}

/* Or a few of them would make this server's own card too large for a frame. */
TEST(an_endpoint_that_is_passed_on_is_short) {
    directory known = {0};
    directory_add_caller(&known, path_format("tcp://server:%04000d", 7400).text);
    directory_add_caller(&known, "tcp://server:65535");
    json_t *listed = directory_endpoints(&known);
    assert_int_equal(json_array_size(listed), 1);
    assert_string_equal(json_string_value(json_array_get(listed, 0)), "tcp://server:65535");
    json_decref(listed);
    directory_clear(&known);
}

static link_caller caller_named(char name) {
    return (link_caller){{(unsigned char)name}, 1};
}

/* For each letter a call of that caller's. Returns how many were let in. */
static int offer_calls(call_queue *queue, const char *names) {
    int admitted = 0;
    for (; *names; names++) {
        const link_caller caller = caller_named(*names);
        call_slot *slot = queue_find_slot(queue, &caller);
        if (!slot)
            continue;
        queue_release(slot);
        queue_admit(queue, slot, &caller, admitted++, &(call_shape){{0, 1}, .width = 1, 1, 1});
        slot->state = SLOT_WAITING;
    }
    return admitted;
}

static void assert_served_in_order(call_queue *queue, const char *expected) {
    for (call_slot *slot; (slot = queue_start_next(queue)); queue_release(slot))
        assert_int_equal(slot->caller.bytes[0], *expected++);
    assert_int_equal(*expected, '\0');
}

TEST(callers_share_the_room_and_take_turns) {
    call_queue queue;
    const link_caller a = caller_named('a'), c = caller_named('c');
    queue_init(&queue, 6);
    assert_int_equal(offer_calls(&queue, "aaaaaaaaa"), 6);
    assert_int_equal(queue_seen_by(&queue, &a).window, 6);
    assert_int_equal(offer_calls(&queue, "bbbbbaaa"), 3);
    assert_int_equal(queue_seen_by(&queue, &a).window, 3);
    assert_int_equal(queue_seen_by(&queue, &c).window, 2);
    assert_true(queue_seen_by(&queue, &a).work == 3);
    assert_served_in_order(&queue, "ababab");
    assert_int_equal(offer_calls(&queue, "abcdefgg"), 6); /* nobody gives up its only call */
    assert_served_in_order(&queue, "abcdef");
    free(queue.slots.items);
}

TEST(a_call_that_is_being_worked_on_keeps_its_place) {
    call_queue queue;
    queue_init(&queue, 2);
    offer_calls(&queue, "aa");
    call_slot *first = queue_start_next(&queue), *second = queue_start_next(&queue);
    second->state = SLOT_ANSWERED;
    assert_int_equal(offer_calls(&queue, "b"), 0);
    second->state = SLOT_SENT;
    assert_int_equal(offer_calls(&queue, "b"), 1);
    assert_int_equal(first->state, SLOT_WORKING);
    queue_release(first);
    assert_served_in_order(&queue, "b");
    free(queue.slots.items);
}

TEST(a_call_that_trickles_in_yields_to_a_caller_with_none) {
    call_queue queue;
    const link_caller a = caller_named('a'), d = caller_named('d');
    queue_init(&queue, 3);
    offer_calls(&queue, "abc");
    call_slot *slots = queue.slots.items;
    assert_null(queue_find_stalled(&queue, &d, 1000)); /* all have come whole */
    slots[1].state = slots[2].state = SLOT_RECEIVING;
    slots[1].body.filled = INT64_C(5) * QUEUE_LEAST_BYTES_A_SECOND;
    slots[2].body.filled = 1;
    assert_null(queue_find_stalled(&queue, &d, QUEUE_GRACE_SECONDS - 1));
    assert_ptr_equal(queue_find_stalled(&queue, &d, QUEUE_GRACE_SECONDS + 6), &slots[2]);
    assert_null(queue_find_stalled(&queue, &a, QUEUE_GRACE_SECONDS + 6));
    queue_release(&slots[2]);
    assert_null(queue_find_stalled(&queue, &d, QUEUE_GRACE_SECONDS + 4));
    assert_ptr_equal(queue_find_stalled(&queue, &d, QUEUE_GRACE_SECONDS + 6), &slots[1]);
    queue_release(&slots[1]);
    assert_served_in_order(&queue, "a");
    free(queue.slots.items);
}

TEST(answers_that_are_not_taken_stop_their_callers_and_then_all) {
    const link_caller a = caller_named('a'), b = caller_named('b'), c = caller_named('c');
    const call_shape shape = {{0, 1}, .width = 8, 8, 1};
    unacked_replies unacked = {.bound_bytes = 2 * call_answer_bytes(&shape)};
    for (int number = 0; number < 4; number++) {
        assert_int_equal(unacked_replies_allow_call(&unacked, &a), number < 2);
        assert_true(unacked_replies_allow_call(&unacked, &c));
        unacked_replies_add(&unacked,
                            &(call_slot){.caller = number < 2 ? a : b, .connection = number / 2, number, shape});
    }
    assert_false(unacked_replies_allow_call(&unacked, &c));
    assert_false(unacked_replies_acknowledge(&unacked, &b, 0));
    assert_true(unacked_replies_acknowledge(&unacked, &a, 0) && unacked_replies_allow_call(&unacked, &c) &&
                !unacked_replies_allow_call(&unacked, &a));
    unacked_replies_drop_connection(&unacked, 1);
    assert_true(unacked_replies_allow_call(&unacked, &a) && unacked.pending.count == 1);
    free(unacked.pending.items);
}

TEST(the_log_is_not_flooded) {
    rate_limit limits = {0};
    assert_true(rate_limit_may_log(&limits, "a call", "x", 100));
    assert_false(rate_limit_may_log(&limits, "a call", "x", 159));
    assert_true(rate_limit_may_log(&limits, "a frame", "x", 159));
    assert_true(rate_limit_may_log(&limits, "a call", "x", 160));
    int lines = 0;
    for (int address = 0; address < 1000; address++)
        lines += rate_limit_may_log(&limits, "a call", figure_count(address).text, 300);
    assert_int_equal(lines, RATE_LIMIT_COUNTERS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_route_is_the_quickest_way),
        cmocka_unit_test(backward_takes_one_hop_if_it_can),
        cmocka_unit_test(routes_match_an_exhaustive_search),
        cmocka_unit_test(gaps_are_named),
        cmocka_unit_test(a_server_goes_where_the_throughput_is_least),
        cmocka_unit_test(fp16_keeps_what_lies_outside_its_range),
        cmocka_unit_test(an_impossible_card_is_refused),
        cmocka_unit_test(an_endpoint_that_is_passed_on_is_short),
        cmocka_unit_test(callers_share_the_room_and_take_turns),
        cmocka_unit_test(a_call_that_is_being_worked_on_keeps_its_place),
        cmocka_unit_test(a_call_that_trickles_in_yields_to_a_caller_with_none),
        cmocka_unit_test(answers_that_are_not_taken_stop_their_callers_and_then_all),
        cmocka_unit_test(the_log_is_not_flooded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
