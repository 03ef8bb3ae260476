/* `bytes` as a tokenizer.json: a byte-level BPE without merges. The end-of-text token is in the vocabulary but is not
 * an added token, so no text leads to it. A folder is known to hold `bytes` by these very bytes, and its fingerprint
 * comes from them, so changing them breaks the resume of old runs. */
#include <pthread.h>

#include "text/tokenizer/pipeline.h"

#define BYTE_LEVEL \
    "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false, \"use_regex\": false}"

static buffer text;

static void write_text(void) {
    buffer_print(&text, "{\n"
                        "  \"version\": \"1.0\",\n"
                        "  \"added_tokens\": [],\n"
                        "  \"normalizer\": null,\n"
                        "  \"pre_tokenizer\": " BYTE_LEVEL ",\n"
                        "  \"post_processor\": null,\n"
                        "  \"decoder\": " BYTE_LEVEL ",\n"
                        "  \"model\": {\n"
                        "    \"type\": \"BPE\",\n"
                        "    \"merges\": [],\n"
                        "    \"vocab\": {\n");
    for (int byte = 0; byte < 256; byte++)
        buffer_print(&text, "      \"\\u%04" PRIx32 "\": %d,\n", (uint32_t)alphabet_character((unsigned char)byte),
                     byte);
    buffer_print(&text, "      \"<|endoftext|>\": %d\n    }\n  }\n}\n", BUILTIN_END_ID);
}

text_slice builtin_tokenizer_text(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, write_text);
    return slice_of(&text);
}
