/* The swarm's state machine under seeded faults. SIMULATOR_SEEDS asks for more seeds and peers, and SIMULATOR_TRACE for
 * every record. */
#include "unit.h"

#include <math.h>

#include "base/random.h"
#include "simulator.h"

static uint64_t seeds(uint64_t usual) {
    const char *asked = getenv("SIMULATOR_SEEDS");
    return asked ? strtoull(asked, NULL, 10) : usual;
}

static world *gather(world_settings settings, int count, double batch_seconds) {
    settings.min_peers = count;
    settings.latency = settings.latency > 0 ? settings.latency : 0.05;
    world *all = world_new(settings);
    for (int i = 0; i < count; i++)
        world_add(all, (node_settings){.batch_seconds = batch_seconds});
    return all;
}

static void finish(world *all) {
    world_run_to_end(all);
    world_free(all);
}

static int count_all(const world *all, const char *event, const char *words) {
    int count = 0;
    for (int i = 0; i < all->count; i++)
        count += node_count_records(&all->nodes[i], event, words);
    return count;
}

TEST(shares_follow_speeds_and_nothing_is_wasted) {
    world *all = world_new((world_settings){1, .steps = 20, .target_rows = 400, .min_peers = 4, .latency = 0.05});
    const double seconds[] = {0.1, 0.2, 0.2, 1};
    for (int i = 0; i < 4; i++)
        world_add(all, (node_settings){.is_outbound = i >= 2, .batch_seconds = seconds[i]});
    world_run_to_end(all);
    int64_t rows = 0;
    for (int i = 0; i < 4; i++) {
        assert_true(all->nodes[i].has_ended && all->nodes[i].fewest_rows >= 400 && all->nodes[i].most_members == 4);
        const double ratio = (double)all->nodes[i].rows * seconds[i] / ((double)all->nodes[0].rows * seconds[0]);
        assert_true(ratio > 0.9 && ratio < 1.3);
        rows += all->nodes[i].rows;
    }
    assert_true(rows < 20 * 420);
    assert_int_equal(count_all(all, "left_out", "") + count_all(all, "resync", "") + count_all(all, "warning", ""), 0);
    world_free(all);
}

TEST(a_peer_that_is_slower_than_the_rounds_does_not_hold_them_up) {
    world *all = world_new((world_settings){2, .steps = 50, .target_rows = 16, .min_peers = 2, .latency = 0.01});
    world_add(all, (node_settings){.batch_seconds = 0.1});
    const node *slow = world_add(all, (node_settings){.batch_seconds = 5});
    world_run_to_step(all, all->nodes, 50);
    assert_true(all->now < 40 && node_count_records(slow, "left_out", "stale"));
    world_run_to_end(all);
    assert_true(slow->has_ended);
    world_free(all);
}

TEST(long_batches_are_waited_for) {
    world *all = world_new((world_settings){2, .steps = 20, .target_rows = 8, .min_peers = 2, .latency = 0.05});
    world_add(all, (node_settings){.batch_seconds = 20});
    world_add(all, (node_settings){.batch_seconds = 26});
    world_run_to_end(all);
    assert_true(count_all(all, "left_out", "") <= 2 && all->nodes[1].rows >= 18 * 4);
    world_free(all);
}

TEST(diloco_waits_for_a_slower_peer_and_takes_what_a_far_slower_one_has) {
    world *all = world_new((world_settings){2, .steps = 95, .local_steps = 20, .min_peers = 3, .latency = 0.05});
    const double seconds[] = {0.5, 0.6, 2};
    for (int i = 0; i < 3; i++)
        world_add(all, (node_settings){.batch_seconds = seconds[i]});
    world_run_to_end(all);
    assert_true(all->nodes[0].commits == 5 && all->nodes[0].rows == 95 * 4 && all->nodes[1].rows == 95 * 4);
    assert_true(all->nodes[2].rows >= 95 && all->nodes[2].rows < 95 * 2 && !count_all(all, "left_out", ""));
    world_free(all);
}

TEST(a_contribution_that_is_not_finite_is_left_out) {
    world *all = gather((world_settings){3, .steps = 5, .target_rows = 24}, 3, 0.1);
    world_run_to_step(all, all->nodes, 2);
    all->nodes[1].spoils_next = true;
    world_run_to_end(all);
    assert_int_equal(count_all(all, "left_out", "not finite"), 1);
    assert_true(all->nodes[0].fewest_rows >= 24);
    world_free(all);
}

/* At every moment of a round, and whoever it is. */
TEST(a_round_that_loses_a_peer_is_done_without_it) {
    int redone = 0;
    for (int moment = 0; moment < 80; moment++) {
        world *all = gather((world_settings){(uint64_t)moment, .steps = 4, .target_rows = 16, .jitter = 0.05}, 4, 0.1);
        world_run_to_step(all, all->nodes, 1);
        world_run(all, 0.007 * moment);
        world_kill(all, &all->nodes[moment % 4], moment / 4 % 2);
        world_run_to_end(all);
        for (int i = 0; i < 4; i++)
            assert_int_equal(all->nodes[i].has_ended, i != moment % 4);
        assert_int_equal(count_all(all, "resync", "took the state"), 0);
        redone += count_all(all, "redo", "") > 0;
        world_free(all);
    }
    assert_true(redone > 10);
}

TEST(after_a_partition_the_side_that_is_behind_takes_the_state_of_the_other) {
    world *all = gather((world_settings){4, .steps = 100, .target_rows = 40}, 5, 0.2);
    world_run_to_step(all, all->nodes, 3);
    all->nodes[0].side = all->nodes[1].side = 1;
    world_run(all, 40);
    assert_true(all->nodes[0].step > 10 && all->nodes[2].step > all->nodes[0].step);
    all->nodes[0].side = all->nodes[1].side = 0;
    world_run_to_end(all);
    for (int i = 0; i < 5; i++)
        assert_int_equal(node_count_records(&all->nodes[i], "resync", "took the state"), i < 2);
    world_free(all);
}

/* A checkpoint's head at step 500. Those of release 0.1 name no history. */
static json_t *saved_head(int64_t history) {
    return json_build("{si si si so*}", "step", 500, "targets", 9000, "hash", 77, "history",
                      history ? json_integer(history) : NULL);
}

TEST(a_peer_of_another_experiment_is_refused_however_far_ahead) {
    json_t *heads[] = {saved_head(12345), saved_head(0), NULL /* a branch of some run's checkpoint */};
    for (size_t i = 0; i < COUNT(heads); i++) {
        world *all = gather((world_settings){i, .steps = 1000, .target_rows = 16}, 2, 0.1);
        world_run_to_step(all, all->nodes, 5);
        const node *old = world_add(all, (node_settings){.batch_seconds = 0.1, .step = 500, .head = heads[i]});
        world_run(all, 5);
        assert_true(!old->swarm && !old->commits && old->failure.kind == ERR_INPUT);
        assert_non_null(strstr(old->failure.text, "at step 500 of another experiment"));
        assert_int_equal(node_count_records(all->nodes, "warning", "another experiment"), 1);
        assert_true(all->nodes[0].step < 100 && all->nodes[0].step > 5 && !count_all(all, "resync", ""));
        world_free(all);
        json_decref(heads[i]);
    }
}

TEST(a_peer_that_resumes_the_swarms_own_history_is_followed) {
    for (int64_t history = 0; history <= 12345; history += 12345) {
        json_t *ahead = saved_head(history), *behind = saved_head(history);
        json_object_update_new(behind, json_build("{si si}", "step", 400, "hash", 55));
        world *all = world_new((world_settings){1, .steps = 520, .target_rows = 16, .min_peers = 1, .latency = 0.05});
        const node *first = world_add(all, (node_settings){.batch_seconds = 0.1, .step = 400, .head = behind});
        world_run_to_step(all, first, 403);
        world_add(all, (node_settings){.batch_seconds = 0.1, .step = 500, .head = ahead});
        world_run_to_end(all);
        assert_true(all->nodes[1].has_ended && node_count_records(first, "resync", "took the state"));
        world_free(all);
        json_decref(ahead);
        json_decref(behind);
    }
}

/* The one that calls was cut off at the start, or else the one that it calls has lost its steps since they met. */
TEST(founders_that_began_apart_merge) {
    for (int is_return = 0; is_return < 2; is_return++) {
        json_t *head = is_return ? saved_head(12345) : NULL;
        world *all = world_new((world_settings){1, .steps = 900, .target_rows = 16, .min_peers = 1, .latency = 0.05});
        node *first =
            world_add(all, (node_settings){.batch_seconds = 0.1, .remembered_history = is_return ? 12345 : 0});
        node *second = world_add(
            all, (node_settings){.batch_seconds = 0.2, .was_member = true, .step = head ? 500 : 0, .head = head});
        second->side = 1;
        world_run(all, 20);
        assert_true(first->commits && second->commits);
        second->side = 0;
        world_run_to_end(all);
        assert_true(first->has_ended && second->has_ended && count_all(all, "resync", "took the state"));
        world_free(all);
        json_decref(head);
    }
}

TEST(weights_that_drift_are_found_and_replaced) {
    for (int64_t step = 4; step <= 5; step++) { /* the second shows only after the last round */
        for (int drifter = 0; drifter < 3; drifter++) {
            world *all = gather((world_settings){5, .steps = 6, .target_rows = 12}, 3, 0.1);
            json_decref(all->weights_by_head);
            all->weights_by_head = NULL;
            world_run_to_step(all, &all->nodes[drifter], step);
            world_run(all, 0.2);
            ((float *)all->nodes[drifter].state)[200] += 1;
            world_run_to_end(all);
            assert_int_equal(count_all(all, "resync", "weights_hash"), 1);
            assert_int_equal(node_count_records(&all->nodes[drifter], "resync", "weights_hash"), 1);
            world_free(all);
        }
    }
}

static node *join_slowly(world **all, double bytes_per_second, int64_t steps) {
    *all = gather((world_settings){6, steps, .target_rows = 8, .latency = 0.01, .padding_bytes = 1 << 20}, 2, 0.05);
    world_run_to_step(*all, (*all)->nodes, 70);
    return world_add(*all, (node_settings){.batch_seconds = 0.05, .bytes_per_second = bytes_per_second});
}

TEST(a_newcomer_catches_up_though_the_download_outlasts_the_log_and_its_donor) {
    world *all;
    const node *late = join_slowly(&all, 50e3, 300);
    world_run(all, 8);
    assert_true(all->nodes[0].step > 80 && late->step == 0);
    world_kill(all, &all->nodes[node_count_records(late, "waiting", "n1:1")], true);
    world_run_to_end(all);
    assert_true(late->has_ended && late->rows > 100);
    assert_int_equal(node_count_records(late, "waiting", "downloading"), 2);
    assert_int_equal(node_count_records(late, "resync", "caught up"), 1);
    world_free(all);
}

TEST(a_newcomer_that_cannot_keep_up_is_told_the_bandwidth) {
    world *all;
    const node *late = join_slowly(&all, 16e3, 1500);
    world_run_to_end(all);
    assert_non_null(strstr(late->failure.text, "Mbit/s"));
    assert_true(late->rows == 0 && count_all(all, "warning", "goes on without it") >= 1);
    world_free(all);
}

TEST(a_newcomer_that_reaches_nobody_does_not_train) {
    world *all = gather((world_settings){7, .steps = 2, .target_rows = 4}, 1, 0.1);
    node *lost = world_add(all, (node_settings){.batch_seconds = 0.1});
    lost->side = 1;
    world_run_to_end(all);
    assert_non_null(strstr(lost->failure.text, "tcp://n0:1 does not answer"));
    assert_int_equal(lost->step, 0);
    world_free(all);
}

TEST(peers_that_cannot_reach_each_other_still_agree) {
    for (int cut = 0; cut < 4; cut++) {
        world *all = gather((world_settings){8, .steps = 30, .target_rows = 32}, 4, 0.1);
        world_run_to_step(all, all->nodes, 3);
        all->nodes[cut].is_blocked[(cut + 1) % 4] = true;
        world_run_to_end(all);
        assert_int_equal(count_all(all, "resync", "took the state"), 0);
        world_free(all);
    }
}

TEST(a_paused_peer_keeps_no_more_than_a_log) {
    world *all = gather((world_settings){11, .steps = 200, .target_rows = 8, .latency = 0.01}, 2, 0.05);
    node *paused = &all->nodes[1];
    world_run_to_step(all, paused, 3);
    paused->ready_time = INFINITY;
    world_run_to_step(all, all->nodes, 150);
    paused->ready_time = 0;
    world_run_to_end(all);
    assert_true(paused->has_ended && paused->commits < 150);
    assert_int_equal(node_count_records(paused, "resync", "took the state"), 1);
    assert_int_equal(count_all(all, "warning", ""), 0);
    world_free(all);
}

TEST(a_peer_with_little_data_does_not_outrun_the_swarm_when_cut_off) {
    world *all = gather((world_settings){12, .steps = 100, .target_rows = 80}, 3, 0.1);
    world_run_to_step(all, all->nodes, 3);
    all->nodes[0].side = 1;
    all->nodes[0].settings.has_one_batch = true;
    world_run(all, 20);
    all->nodes[0].side = 0;
    world_run_to_end(all);
    assert_true(all->nodes[0].fewest_rows >= 80);
    for (int i = 0; i < 3; i++)
        assert_int_equal(node_count_records(&all->nodes[i], "resync", "took the state"), i == 0);
    world_free(all);
}

TEST(a_peer_that_votes_after_the_last_step_is_told_that_it_has_drifted) {
    world *all = gather((world_settings){5, .steps = 6, .target_rows = 12}, 3, 0.1);
    for (int ended = 0; ended < 3; ended = all->nodes[0].votes + all->nodes[1].votes + all->nodes[2].votes) {
        world_run(all, 0.01);
        for (node *it = all->nodes; it < all->nodes + 3; it++) {
            ((float *)it->state)[200] += it == all->nodes && it->step == 6 && !it->votes ? 1 : 0;
            it->ready_time = it->step == 6 ? INFINITY : it->ready_time;
            it->votes = it->step == 6;
        }
    }
    all->nodes[1].ready_time = all->nodes[2].ready_time = 0;
    world_run(all, 1);
    all->nodes[0].ready_time = 0;
    world_run(all, 1);
    for (int i = 0; i < 3; i++)
        assert_int_equal(all->nodes[i].was_told_of_drift, i == 0);
    world_free(all);
}

TEST(a_newcomer_that_downloads_in_time_but_replays_too_slowly_gives_up) {
    world *all = gather((world_settings){13, .steps = 900, .target_rows = 8, .blocks = 64, .latency = 0.01}, 1, 0.05);
    world_run_to_step(all, all->nodes, 70);
    const node *late = world_add(all, (node_settings){.batch_seconds = 0.05, .bytes_per_second = 6e3});
    world_run_to_end(all);
    assert_non_null(strstr(late->failure.text, "could replay"));
    world_free(all);
}

TEST(a_peer_that_ends_apart_from_the_swarm_says_so) {
    for (int is_paused = 0; is_paused < 2; is_paused++) {
        world *all = gather((world_settings){14, .steps = 100, .target_rows = 8, .latency = 0.01}, 3, 0.05);
        node *apart = &all->nodes[2];
        world_run_to_step(all, apart, 3);
        apart->side = !is_paused;
        apart->ready_time = INFINITY;
        while (all->nodes[0].swarm || all->nodes[1].swarm)
            world_run(all, 1);
        apart->ready_time = 0;
        while (apart->swarm)
            world_run(all, 1);
        assert_true(apart->has_ended && count_all(all, "warning", "may not be the swarm's") == 1);
        assert_int_equal(node_count_records(apart, "warning", is_paused ? "never caught up" : "lost the others"), 1);
        world_free(all);
    }
}

TEST(min_peers_does_not_hold_up_a_restart_in_mid_run) {
    for (int64_t step = 0; step < 2; step++) {
        world *all = world_new((world_settings){15, .steps = 3, .target_rows = 4, .min_peers = 2});
        const node *it = world_add(all, (node_settings){.batch_seconds = 0.1, .step = step, .was_member = true});
        world_run(all, 20);
        assert_int_equal(it->has_ended, step > 0);
        world_free(all);
    }
}

TEST(a_founder_that_returns_with_other_terms_is_told_which) {
    world *all = gather((world_settings){16, .steps = 20, .target_rows = 4}, 1, 0.1);
    const node *back = world_add(all, (node_settings){.seed = 1, .model = "two", .remembers_first = true});
    world_run_to_end(all);
    assert_true(back->failure.kind == ERR_INPUT && strstr(back->failure.text, "run.model differs") && !back->step);
    world_free(all);
}

static int mischief;

static void tamper(node *from, const node *to, json_t *message, buffer *payload) {
    (void)to;
    if (from != from->world->nodes + 2 || from->step < 2)
        return;
    const bool is_part = payload->count && json_get_integer(message, "kind", -1) == 0;
    if (mischief == 0 && is_part)
        payload->count -= 4;
    if (mischief == 1 && is_part)
        memcpy(payload->items, &(float){INFINITY}, sizeof(float));
    if (mischief == 2 && is_part)
        json_object_set_new(message, "key", json_integer(1));
    if (mischief == 3 && json_object_get(message, "number"))
        payload->count -= 1;
    if (mischief == 4 && json_object_get(message, "end"))
        json_object_set_new(message, "end", json_integer(INT64_MAX));
}

TEST(a_peer_that_breaks_the_protocol_is_refused_and_the_others_go_on) {
    static const char *const causes[] = {"a piece of the wrong shape", "not finite", "has not sent",
                                         "a beacon of the wrong shape", "bytes of the wrong shape"};
    for (mischief = 0; mischief < (int)COUNT(causes); mischief++) {
        world *all = gather((world_settings){9, .steps = 10, .target_rows = 12}, 3, 0.1);
        all->tamper = tamper;
        world_run_to_step(all, all->nodes, 8);
        world_kill(all, &all->nodes[2], true);
        assert_true(count_all(all, "warning", causes[mischief]) >= 2);
        assert_true(node_count_records(&all->nodes[2], "warning", "has refused this peer"));
        finish(all);
    }
}

static void disturb(world *all, int stayer) {
    node *it = &all->nodes[(int)(world_draw(all) * all->count)];
    const double choice = world_draw(all);
    if (choice < 0.25 && it != &all->nodes[stayer])
        world_kill(all, it, choice < 0.12);
    else if (choice < 0.55)
        world_add(all, (node_settings){choice < 0.35, stayer, .batch_seconds = 0.1 + world_draw(all)});
    else if (choice < 0.65)
        it->is_frozen = true;
    else if (choice < 0.7)
        it->spoils_next = true;
    else
        for (int i = 0; i < all->count; i++)
            all->nodes[i].side = world_draw(all) < 0.4;
    world_run(all, 15 * world_draw(all));
    it->is_frozen = false;
    for (int i = 0; i < all->count && choice < 0.9; i++)
        all->nodes[i].side = 0;
}

static void survive(uint64_t seed, int count, int disturbances, int64_t steps) {
    const world_settings settings = {seed,
                                     steps,
                                     .target_rows = 16 * (int64_t)count,
                                     .local_steps = seed % 4 == 3 ? 5 : 0,
                                     .format = (codec)(seed % 3),
                                     .jitter = 0.2,
                                     .loss = seed % 2 ? 0.03 : 0.002,
                                     .repeats = 0.02,
                                     .padding_bytes = 70000};
    world *all = gather(settings, count, 0.4);
    world_run_to_step(all, &all->nodes[1], 1);
    all->settings.min_peers = 1;
    world_kill(all, all->nodes, seed % 5); /* the founder */
    int64_t highest = 0;
    for (int i = 0; i < disturbances && highest < steps / 2; i++) {
        disturb(all, 1);
        for (int each = 0; each < all->count; each++)
            highest = MAX(highest, all->nodes[each].step);
    }
    for (int i = 0; i < all->count; i++)
        all->nodes[i].side = 0;
    world_run_to_end(all);
    for (int i = 0; i < all->count; i++)
        assert_string_equal(all->nodes[i].failure.text, "");
    world_free(all);
}

TEST(survivors_agree_after_loss_joins_kills_freezes_and_partitions) {
    for (uint64_t seed = 0; seed < seeds(6); seed++)
        survive(seed, 3 + (int)(seed % 5), 10, seed % 4 == 3 ? 300 : 100);
}

TEST(so_do_64_of_them) {
    for (uint64_t seed = 0; seed <= seeds(0) / 100; seed++)
        survive(2 * seed, 64, 2, 8);
}

/* Heartbeats included. Nor does any peer send more than two gradients a round. */
TEST(a_peers_messages_grow_no_faster_than_the_swarm) {
    for (int count = 4; count <= 64; count *= seeds(0) ? 2 : 4) {
        world *all =
            gather((world_settings){10, .steps = 6, .target_rows = 16 * (int64_t)count, .blocks = 64}, count, 0.25);
        world_run_to_step(all, all->nodes, 2);
        for (int i = 0; i < count; i++)
            all->nodes[i].messages = all->nodes[i].bytes = 0;
        world_run_to_step(all, all->nodes, 5);
        int64_t most = 0, sum = 0;
        for (int i = 0; i < count; i++) {
            most = MAX(most, all->nodes[i].messages);
            sum += all->nodes[i].messages;
            assert_true(all->nodes[i].bytes <= 3 * 2 * all->weights * (int64_t)sizeof(float));
        }
        print_message("%d peers: %" PRId64 " messages a round on average, %" PRId64 " at most\n", count,
                      sum / count / 3, most / 3);
        assert_true(most / 3 <= 10 * (count - 1));
        world_free(all);
    }
}

/* With error feedback, what is sent adds up to what was meant; without, these small entries would never be sent. */
TEST(compression_loses_nothing_in_the_long_run) {
    for (codec format = CODEC_FP16; format < CODEC_COUNT; format++) {
        accumulator own = accumulator_new((range_list){&(block_range){0, 2}, 1, 1});
        float meant[2 * BLOCK_FLOATS], got[2 * BLOCK_FLOATS];
        double total[2 * BLOCK_FLOATS] = {0};
        char result[sizeof meant];
        for (int i = 0; i < 2 * BLOCK_FLOATS; i++)
            meant[i] = i % BLOCK_FLOATS ? 1e5F * (float)random_uniform(1, (uint64_t)i) : 1e8F;
        for (int round = 0; round < 1000; round++) {
            accumulator_add(&own, meant, 1);
            accumulator_own(&own, (block_range){1, 1});
            accumulator_encode(&own, format, (block_range){0, 1}, result);
            accumulator_encode_part(&own, format, own.owned, result + codec_block_bytes(format));
            accumulator_settle(&own, format, result);
            accumulator_unpack(&own, format, result, got);
            for (int i = 0; i < 2 * BLOCK_FLOATS; i++)
                total[i] += got[i];
        }
        for (int i = 0; i < 2 * BLOCK_FLOATS; i++)
            assert_true(fabs(total[i] - 1000.0 * meant[i]) <= (format == CODEC_INT8 ? 1e8 / 250 : 1e8 / 2000));
        accumulator_free(&own);
    }
}

TEST(a_block_keeps_zeros_and_shows_what_is_not_finite) {
    for (codec format = 0; format < CODEC_COUNT; format++) {
        const float odd[] = {0, 1e-40F, 3e38F, INFINITY, NAN};
        for (size_t i = 0; i < COUNT(odd); i++) {
            float block[BLOCK_FLOATS] = {[7] = -odd[i]}, back[BLOCK_FLOATS];
            char bytes[sizeof block + 1];
            codec_encode(format, block, bytes + 1);
            codec_decode(format, bytes + 1, back);
            assert_int_equal(block_is_finite(back), isfinite(odd[i]));
            assert_true(!isfinite(odd[i]) || (back[0] == 0 && fabsf(back[7] + odd[i]) <= 1e-6F * odd[i] + 1e-30F));
        }
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shares_follow_speeds_and_nothing_is_wasted),
        cmocka_unit_test(a_peer_that_is_slower_than_the_rounds_does_not_hold_them_up),
        cmocka_unit_test(long_batches_are_waited_for),
        cmocka_unit_test(diloco_waits_for_a_slower_peer_and_takes_what_a_far_slower_one_has),
        cmocka_unit_test(a_contribution_that_is_not_finite_is_left_out),
        cmocka_unit_test(a_round_that_loses_a_peer_is_done_without_it),
        cmocka_unit_test(after_a_partition_the_side_that_is_behind_takes_the_state_of_the_other),
        cmocka_unit_test(a_peer_of_another_experiment_is_refused_however_far_ahead),
        cmocka_unit_test(a_peer_that_resumes_the_swarms_own_history_is_followed),
        cmocka_unit_test(founders_that_began_apart_merge),
        cmocka_unit_test(weights_that_drift_are_found_and_replaced),
        cmocka_unit_test(a_newcomer_catches_up_though_the_download_outlasts_the_log_and_its_donor),
        cmocka_unit_test(a_newcomer_that_cannot_keep_up_is_told_the_bandwidth),
        cmocka_unit_test(a_newcomer_that_reaches_nobody_does_not_train),
        cmocka_unit_test(peers_that_cannot_reach_each_other_still_agree),
        cmocka_unit_test(a_paused_peer_keeps_no_more_than_a_log),
        cmocka_unit_test(a_peer_with_little_data_does_not_outrun_the_swarm_when_cut_off),
        cmocka_unit_test(a_peer_that_votes_after_the_last_step_is_told_that_it_has_drifted),
        cmocka_unit_test(a_newcomer_that_downloads_in_time_but_replays_too_slowly_gives_up),
        cmocka_unit_test(a_peer_that_ends_apart_from_the_swarm_says_so),
        cmocka_unit_test(min_peers_does_not_hold_up_a_restart_in_mid_run),
        cmocka_unit_test(a_founder_that_returns_with_other_terms_is_told_which),
        cmocka_unit_test(a_peer_that_breaks_the_protocol_is_refused_and_the_others_go_on),
        cmocka_unit_test(survivors_agree_after_loss_joins_kills_freezes_and_partitions),
        cmocka_unit_test(so_do_64_of_them),
        cmocka_unit_test(a_peers_messages_grow_no_faster_than_the_swarm),
        cmocka_unit_test(compression_loses_nothing_in_the_long_run),
        cmocka_unit_test(a_block_keeps_zeros_and_shows_what_is_not_finite),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (!seeds(0)) /* too slow, unless seeds are asked for */
        cmocka_set_skip_filter("so_do_64_of_them");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
