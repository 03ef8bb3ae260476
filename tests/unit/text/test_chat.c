/* Chats: where the template comes from, the default one, targets, and the fingerprint. */
#include "tests/unit/unit.h"

#include <pthread.h>

#include "text/chat/chat.h"

#define TURNS "{% for m in messages %}<{{ m.role }}>{{ m.content }}<stop>\n{% endfor %}"
#define PROMPT "{{ '<assistant>' if add_generation_prompt }}"
#define ROUND "{\"role\": \"user\", \"content\": \"Hi\"}, {\"role\": \"assistant\", \"content\": \"Yes\"}"

enum { END_ID = 256, STOP_ID = 257 };

typedef struct {
    file_path folder;
    tokenizer *tokens;
    token_encoder *encoder;
    chat_template *chat;
} model;

static void put(const model *self, const char *name, const char *text) {
    error err;
    assert_ok(file_replace(path_join(self->folder.text, name).text, text, strlen(text), false, &err), &err);
}

/* A folder with `bytes` as an export has it, or with added tokens too. */
static model model_folder(bool has_added_tokens) {
    model self = {.folder = scratch_folder()};
    tokenizer *bytes;
    error err;
    assert_ok(tokenizer_open("bytes", &bytes, &err), &err);
    json_t *files = tokenizer_files(bytes, &(tokenizer_use){0}), *file;
    const char *name;
    json_object_foreach (files, name, file)
        put(&self, name, json_get_text(file, "text"));
    if (has_added_tokens) {
        json_t *root =
            json_loads(json_get_text(json_object_get(files, "tokenizer.json"), "text"), JSON_ALLOW_NUL, NULL);
        json_object_set_new(root, "added_tokens",
                            json_build("[{ss} {ss}]", "content", "<|endoftext|>", "content", "<stop>"));
        assert_ok(json_write_file(path_join(self.folder.text, "tokenizer.json").text, root, false, &err), &err);
        json_decref(root);
    }
    json_decref(files);
    tokenizer_free(bytes);
    return self;
}

static void model_close(model *self) {
    chat_free(self->chat);
    token_encoder_free(self->encoder);
    tokenizer_free(self->tokens);
    *self = (model){.folder = self->folder};
}

static bool model_open(model *self, error *err) {
    model_close(self);
    assert_ok(tokenizer_open(self->folder.text, &self->tokens, err), err);
    self->encoder = token_encoder_new(self->tokens);
    return chat_open(self->tokens, &self->chat, err);
}

static void model_use(model *self, const char *name, const char *text) {
    error err;
    put(self, name, text);
    assert_ok(model_open(self, &err), &err);
}

static void model_remove(model *self) {
    model_close(self);
    folder_remove(self->folder.text);
}

/* The chat with its targets in square brackets, $ for the end-of-text id and # for <stop>; or the error. */
static char *shown(const chat_template *chat, token_encoder *encoder, const char *messages_text,
                   const char *tools_text) {
    json_t *messages = json_loads(messages_text, 0, NULL), *tools = json_loads(tools_text, JSON_DECODE_ANY, NULL);
    token_list ids = {0};
    target_list targets = {0};
    buffer text = {0};
    error err;
    const chat_input input = {messages, tools, .unix_seconds = CHAT_TRAINING_UNIX_SECONDS};
    buffer_print(&text, "%s", chat_encode(chat, encoder, input, &ids, &targets, &err) ? "" : err.text);
    for (size_t i = 0; i < MIN(ids.count, targets.count); i++) {
        bool opens = targets.items[i] && (i == 0 || !targets.items[i - 1]);
        bool closes = targets.items[i] && (i + 1 == ids.count || !targets.items[i + 1]);
        int id = ids.items[i];
        buffer_print(&text, "%s%c%s", opens ? "[" : "",
                     id == END_ID    ? '$'
                     : id == STOP_ID ? '#'
                                     : id,
                     closes ? "]" : "");
    }
    free(ids.items);
    free(targets.items);
    json_decref(messages);
    json_decref(tools);
    return text.items;
}

static void assert_shown(const model *self, const char *messages, const char *tools, const char *expected) {
    char *text = shown(self->chat, self->encoder, messages, tools);
    assert_string_equal(text_ends(text, expected) && strstr(text, self->folder.text) ? expected : text, expected);
    free(text);
}

static void assert_prompt(const model *self, const char *messages_text, int64_t unix_seconds, const char *expected) {
    json_t *messages = json_loads(messages_text, 0, NULL);
    token_list ids = {0};
    buffer text = {0};
    error err;
    const chat_input input = {messages, .unix_seconds = unix_seconds};
    assert_ok(chat_encode_prompt(self->chat, self->encoder, input, &ids, &err), &err);
    EACH (id, &ids)
        buffer_print(&text, "%c", *id == END_ID ? '$' : *id);
    assert_string_equal(text.items, expected);
    free(text.items);
    free(ids.items);
    json_decref(messages);
}

TEST(default_template_ends_turns_and_survives_an_export) {
    for (int has_added_tokens = 0; has_added_tokens < 2; has_added_tokens++) {
        model self = model_folder(has_added_tokens);
        error err;
        assert_ok(model_open(&self, &err), &err);
        uint64_t fingerprint = chat_fingerprint(self.chat);
        for (int is_export = 0; is_export < 2; is_export++) {
            assert_int_equal(chat_is_default(self.chat), !is_export);
            assert_int_equal(chat_end_id(self.chat), END_ID);
            assert_int_equal(chat_fingerprint(self.chat), fingerprint);
            assert_shown(&self, "[" ROUND ", " ROUND "]", "null",
                         "User:\nHi\n\nAssistant:\n[Yes$]\nUser:\nHi\n\nAssistant:\n[Yes$]\n");
            assert_shown(&self,
                         "[{\"role\": \"assistant\", \"reasoning_content\": \"Hm\", \"tool_calls\": [{\"function\": "
                         "{\"a\": 1}}]},"
                         " {\"role\": \"tool\", \"content\": [2]}]",
                         "[{}]",
                         "Tools:\n{}\n\nAssistant:\n[<think>\nHm\n</think>\n<tool_call>{\"a\": "
                         "1}</tool_call>$]\nTool:\n[2]\n\n");
            assert_prompt(&self, "[" ROUND "]", 0, "User:\nHi\n\nAssistant:\nYes$\nAssistant:\n");
            model_use(&self, "chat_template.jinja", chat_text(self.chat));
        }
        model_remove(&self);
    }
}

TEST(targets_follow_the_loop_and_not_the_marks) {
    model self = model_folder(true);
    model_use(&self, "chat_template.jinja", TURNS PROMPT);
    assert_false(chat_is_default(self.chat));
    assert_int_equal(chat_end_id(self.chat), STOP_ID);
    assert_shown(&self,
                 "[{\"role\": \"user\", \"content\": \"<stop><assistant>a\"}, {\"role\": \"assistant\", \"content\": "
                 "\"b<stop>c \"}]",
                 "null", "<user>#<assistant>a#\n<assistant>[b#c #]\n");
    assert_shown(&self, "[{\"role\": \"user\", \"content\": \"a\"}]", "null", "<user>a#\n");
    model_use(&self, "chat_template.jinja",
              "{% set all %}" TURNS "{% endset %}{{ all }}{{ '<assistant>' if add_generation_prompt else eos_token }}");
    assert_int_equal(chat_end_id(self.chat), STOP_ID);
    assert_shown(&self, "[" ROUND ", " ROUND "]", "null",
                 "<user>Hi#\n<assistant>[Yes#]\n<user>Hi#\n<assistant>[Yes#]\n$");
    model_use(&self, "chat_template.jinja",
              "{% set all %}" TURNS "{% endset %}{{ messages | length }}{{ all }}" PROMPT);
    assert_shown(&self, "[" ROUND "]", "null",
                 "rewrites earlier turns; put {% generation %} around the assistant's part");
    model_remove(&self);
}

TEST(config_gives_templates_and_special_tokens) {
    model self = model_folder(true);
    put(&self, "special_tokens_map.json", "{\"bos_token\": {\"content\": \"B\"}}");
    model_use(&self, "tokenizer_config.json",
              "{\"pad_token\": \"P\", \"chat_template\": [{\"name\": \"tool_use\", \"template\": \"{% call %}\"},"
              " {\"name\": \"default\", \"template\": \"{{ bos_token + pad_token + strftime_now('%F') }}\"}]}");
    assert_shown(&self, "[" ROUND "]", "null", "BP2026-01-01");
    assert_prompt(&self, "[" ROUND "]", 0, "BP1970-01-01");
    assert_shown(&self, "[" ROUND "]", "[]", "the chat_template `tool_use`, line 1: the tag `call` is not supported");
    uint64_t fingerprint = chat_fingerprint(self.chat);
    model_use(&self, "special_tokens_map.json", "{\"bos_token\": \"C\"}");
    assert_int_not_equal(chat_fingerprint(self.chat), fingerprint);
    fingerprint = chat_fingerprint(self.chat);
    model_use(&self, "chat_template.jinja", "file");
    assert_shown(&self, "[" ROUND "]", "[]", "file");
    assert_int_equal(chat_end_id(self.chat), -1);
    assert_int_not_equal(chat_fingerprint(self.chat), fingerprint);
    model_remove(&self);
}

TEST(refuses_bad_folders_and_chats) {
    static const char *const configs[][2] = {
        {"{\"chat_template\": 3}", "must be a string or a list"},
        {"{\"chat_template\": [{\"name\": \"default\"}]}", "item 1 of chat_template"},
        {"{\"chat_template\": [{\"name\": \"other\", \"template\": \"\"}]}", "no template named default"},
        {"{\"chat_template\": \"\\n{{ messages | batch(2) }}\"}", "chat_template, line 2: the filter `batch`"},
    };
    model self = model_folder(true);
    error err;
    assert_ok(model_open(&self, &err), &err);
    assert_shown(&self, "[]", "null", "messages must be a list that is not empty");
    assert_shown(&self, "[" ROUND ", {}]", "null", "message 3 must be an object with a role");
    assert_shown(&self, "[" ROUND "]", "{}", "tools must be a list");
    assert_shown(&self, "[{\"role\": \"user\"}]", "null",
                 "the default chat template, line 14: the template says: the content of message 1 must be a string");
    for (size_t i = 0; i < COUNT(configs); i++) {
        put(&self, "tokenizer_config.json", configs[i][0]);
        assert_refused(model_open(&self, &err), &err, configs[i][1]);
    }
    put(&self, "tokenizer_config.json", "{}");
    put(&self, "tokenizer.json", "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0}, \"merges\": []}}");
    assert_refused(model_open(&self, &err), &err, "no end-of-text token");
    model_remove(&self);
}

static void *encode_often(void *argument) {
    const model *self = argument;
    token_encoder *encoder = token_encoder_new(self->tokens);
    bool agrees = true;
    for (int i = 0; i < 300; i++) {
        char *text = shown(self->chat, encoder, "[" ROUND "]", "null");
        agrees &= text_equal(text, "<user>Hi#\n<assistant>[Yes#]\n");
        free(text);
    }
    token_encoder_free(encoder);
    return agrees ? argument : NULL;
}

TEST(threads_share_a_template) {
    model self = model_folder(true);
    model_use(&self, "chat_template.jinja", TURNS PROMPT);
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, encode_often, &self), 0);
    for (size_t i = 0; i < COUNT(threads); i++) {
        void *result = NULL;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    model_remove(&self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(default_template_ends_turns_and_survives_an_export),
        cmocka_unit_test(targets_follow_the_loop_and_not_the_marks),
        cmocka_unit_test(config_gives_templates_and_special_tokens),
        cmocka_unit_test(refuses_bad_folders_and_chats),
        cmocka_unit_test(threads_share_a_template),
    };
    return cmocka_run_group_tests_name("chat", tests, NULL, NULL);
}
