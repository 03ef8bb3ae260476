#include "unit.h"

#include <sys/socket.h>
#include <unistd.h>

#include "base/random.h"
#include "wire/lifeline.h"
#include "wire/link_endpoint.h"
#include "wire/port.h"

static json_t *sample_message(void) {
    return message_new(
        "sample", 3,
        json_build("{s[I I f b n s] s{}}", "list", INT64_MIN, INT64_MAX, 0.1, true, "caf\xc3\xa9", "empty"));
}

TEST(messages_survive_the_wire_and_damage_is_an_error) {
    json_t *sent = sample_message(), *got;
    buffer bytes = {0};
    error err;
    message_encode(sent, &bytes);
    assert_ok(message_decode(bytes.items, bytes.count, &got, &err), &err);
    assert_true(json_equal(sent, got));
    json_decref(got);
    for (size_t size = 0; size < bytes.count; size++)
        assert_refused(message_decode(bytes.items, size, &got, &err), &err, "not one msgpack value");
    assert_refused(message_decode(bytes.items, bytes.count + 1, &got, &err), &err, "not one msgpack value");
    for (uint64_t round = 0; round < 3000; round++) {
        size_t at = random_bits(1, round) % bytes.count;
        char kept = bytes.items[at];
        bytes.items[at] = (char)random_bits(2, round);
        assert_true(message_decode(bytes.items, bytes.count, &got, &err) ? json_get_text(got, "type") != NULL
                                                                         : got == NULL);
        json_decref(got);
        bytes.items[at] = kept;
    }
    json_object_set_new(sent, "v", json_integer(2));
    bytes.count = 0;
    message_encode(sent, &bytes);
    assert_refused(message_decode(bytes.items, bytes.count, &got, &err), &err, "protocol version 2");
    json_decref(sent);
    free(bytes.items);
}

static bool decodes_with_nulls(uint32_t announced, size_t present, error *err) {
    static const char head[] = "\x84\xa1v\x01\xa4type\xa1t\xa4step\x01\xa1z\xdd";
    const size_t size = strlen(head) + 4 + present;
    char *bytes = memset(NEW_ARRAY(char, size), 0xc0, size);
    memcpy(mempcpy(bytes, head, strlen(head)), &(uint32_t){__builtin_bswap32(announced)}, 4);
    json_t *got;
    const bool ok = message_decode(bytes, size, &got, err);
    json_decref(got);
    free(bytes);
    return ok;
}

TEST(a_message_gets_no_memory_for_values_that_it_only_announces) {
    const uint32_t room = MESSAGE_MOST_VALUES - 9; /* the map, four keys and their values */
    error err;
    assert_ok(decodes_with_nulls(room, room, &err), &err);
    assert_refused(decodes_with_nulls(room + 1, room + 1, &err), &err, "more than 4,194,304 values");
    assert_refused(decodes_with_nulls(UINT32_MAX, 3, &err), &err, "not one msgpack value");
}

TEST(a_lifeline_never_blocks_and_keeps_the_last_words) {
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    lifeline near = {.descriptor = ends[0]}, far = {.descriptor = ends[1]};
    char *filler = text_format("%*s", 3 << 20, "");
    json_t *large = message_new("large", 0, json_build("{ss}", "filler", filler)), *small = sample_message(),
           *got = NULL;
    error err;
    lifeline_send(&near, large);
    assert_true(near.unsent.count > 0);
    for (; !got; lifeline_flush(&near))
        assert_ok(lifeline_receive(&far, &got, &err), &err);
    assert_true(json_equal(got, large));
    json_decref(got);
    lifeline_send(&near, small);
    lifeline_close(&near);
    assert_true(lifeline_receive(&far, &got, &err) && json_equal(got, small));
    json_decref(got);
    assert_true(lifeline_receive(&far, &got, &err) && !got && far.closed);
    lifeline_close(&far);
    json_decref(large), json_decref(small), free(filler);
}

TEST(a_segment_is_shared_and_bounded) {
    segment own = {0};
    error err;
    assert_ok(segment_create(&own.descriptor, &err), &err);
    segment peer = {.descriptor = own.descriptor};
    assert_null(segment_view(&peer, 0, 1));
    assert_ok(segment_size(&own, 8192, &err) && segment_reserve(&own, 0, 8192, &err), &err);
    own.base[5000] = 'x';
    const char *seen = segment_view(&peer, 5000, 3192);
    assert_true(seen && *seen == 'x');
    assert_null(segment_view(&peer, 5000, 3193));
    assert_null(segment_view(&peer, -1, 2));
    assert_null(segment_view(&peer, 1, INT64_MAX));
    segment_discard(&own, 4096, 4096);
    assert_true(seen && *seen == 0);
    close(own.descriptor);
}

static json_t *await(port *on, int *peer) {
    json_t *message;
    while (!(message = port_receive(on, peer))) {
        poll_list list = {0};
        port_add_to_poll(on, &list);
        poll_list_wait(&list, -1);
    }
    return message;
}

TEST(ports_name_the_sender_and_drop_other_generations) {
    static port server, dialler; /* like a stage's, they last as long as the process */
    static void *context;
    context = zmq_ctx_new();
    file_path folder = scratch_folder(), endpoint = path_format("ipc://%s/0", folder.text);
    json_t *serving =
        json_build("{ss s[{ss} {ss}]}", "bind", endpoint.text, "peers", "name", "trainer.0", "name", "trainer.1");
    json_t *dialling = json_build("{s[{ss ss}]}", "peers", "name", "loader", "connect", endpoint.text);
    port_open(&dialler, context, dialling, "trainer.1", 4);
    port_send(&dialler, 0, message_new("stale", 1, NULL));
    dialler.generation = 5;
    port_send(&dialler, 0, message_new("fresh", 2, NULL));
    port_open(&server, context, serving, "loader", 5);
    int peer;
    json_t *question = await(&server, &peer);
    assert_true(message_is(question, "fresh") && peer == 1 && text_equal(json_get_text(question, "from"), "trainer.1"));
    port_send(&server, peer, message_new("answer", 2, NULL));
    json_t *answer = await(&dialler, NULL);
    assert_true(message_is(answer, "answer") && message_step(answer) == 2);
    json_decref(question), json_decref(answer), json_decref(serving), json_decref(dialling);
    folder_remove(folder.text);
}

/* 127.2 is no address to inet_pton, so it goes the way of a name, with no name server to ask. */
TEST(a_listener_takes_the_address_of_its_hosts_name) {
    figure address;
    error err;
    assert_ok(link_listen_address("127.2", &address, &err), &err);
    assert_string_equal(address.text, "127.0.0.2");
    assert_ok(link_listen_address("localhost", &address, &err), &err);
    assert_string_equal(address.text, "127.0.0.1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_listener_takes_the_address_of_its_hosts_name),
        cmocka_unit_test(messages_survive_the_wire_and_damage_is_an_error),
        cmocka_unit_test(a_message_gets_no_memory_for_values_that_it_only_announces),
        cmocka_unit_test(a_lifeline_never_blocks_and_keeps_the_last_words),
        cmocka_unit_test(a_segment_is_shared_and_bounded),
        cmocka_unit_test(ports_name_the_sender_and_drop_other_generations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
