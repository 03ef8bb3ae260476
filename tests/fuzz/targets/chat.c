/* A chat_template.jinja, which is opened and then given a chat with tools. Each id must get its flag. */
#include "text/chat/chat.h"

#include "tests/fuzz/fuzz.h"

static const char tokenizer_text[] =
    "{\"added_tokens\": [{\"content\": \"<s>\", \"special\": true}, {\"content\": \"</s>\", \"special\": true}],"
    " \"model\": {\"vocab\": {\"?\": 0, \"a\": 1, \"n\": 2, \"an\": 3, \" \": 4}, \"merges\": [\"a n\"],"
    " \"unk_token\": \"?\"}}";

static const char chat_json[] =
    "{\"tools\": [{\"function\": {\"name\": \"add\", \"parameters\": {\"a\": [1, -2.5, null, true]}}}], \"messages\": ["
    " {\"role\": \"system\", \"content\": \" Be brief.\\n\"}, {\"role\": \"user\", \"content\": \"Caf\\u00e9 </s>?\"},"
    " {\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"function\": {\"name\": \"add\"}}]},"
    " {\"role\": \"tool\", \"content\": \"3\"}, {\"role\": \"assistant\", \"content\": \"<think>a</think>an\"}]}";

/* These last as long as the process. */
static tokenizer *tokens;
static token_encoder *encoder;
static json_t *chat;

static void use_template(const chat_template *template) {
    const chat_input input = {json_object_get(chat, "messages"), json_object_get(chat, "tools"),
                              CHAT_TRAINING_UNIX_SECONDS, json_object_get(chat, "chat_template_kwargs")};
    token_list ids = {0};
    target_list targets = {0};
    error err = {0};
    if (!fuzz_accepted(chat_encode(template, encoder, input, &ids, &targets, &err), &err))
        CHECK(!ids.count);
    CHECK(ids.count == targets.count);
    fuzz_accepted(chat_encode_prompt(template, encoder, input, &ids, &err), &err);
    free(ids.items);
    free(targets.items);
}

void fuzz_chat(const char *data, size_t size) {
    error err = {0};
    if (!tokens) {
        const file_path path = fuzz_write("chat", "tokenizer.json", tokenizer_text, strlen(tokenizer_text));
        CHECK(tokenizer_open(path.text, &tokens, &err));
        encoder = token_encoder_new(tokens);
        chat = json_loads(chat_json, 0, NULL);
        CHECK(chat);
    }
    fuzz_write("chat", "chat_template.jinja", data, size);
    chat_template *template;
    if (!fuzz_accepted(chat_open(tokens, &template, &err), &err))
        return;
    use_template(template);
    chat_free(template);
}
