#include "metadata.h"

#include <ctype.h>

#include "field_paths.h"
#include "text/spans.h"

/* Names under which a longer phrase still only describes the record. A title may even end as a sentence does. */
#define TITLE_NAMES "title|name|author|authors|license|licence|publisher|journal|venue|user_agent|file_name|filename"
#define DESCRIBING_NAMES                                                                                             \
    "source|dataset|origin|domain|category|categories|subcategory|topic|topics|subject|tag|tags|keywords|type|task|" \
    "genre|label|labels|label_text|label_name|section|path|file|file_path|meta|metadata|date|time|timestamp|location"

#define CONTENT_NAMES                                                                                            \
    "text|sentence|content|body|prompt|question|instruction|input|query|context|passage|document|hint|choices|"  \
    "options|"                                                                                                   \
    "completion|answer|answers|output|response|solution|summary|translation|explanation|rationale|reasoning|"    \
    "reasoning_content|thinking|thought|system|system_prompt|history|messages|conversations|conversation|tools|" \
    "functions|tool_calls|function_call|refusal|premise|hypothesis|text_pair|sentence2|text2|seq_lengths|"       \
    "train_detail|chosen|rejected"
#define MEDIA_NAMES "image|images|audio|audios|video|videos"

enum { TAG_WORDS = 4, PHRASE_WORDS = 30, WORD_BYTES = 256, LINE_BYTES = 2048 };

typedef struct {
    size_t half_words; /* a word has a letter and no digit, so that ids, versions and dates count for little */
    size_t pieces;     /* between spaces */
    size_t longest_piece_bytes;
    bool has_break, ends_sentence;
} text_shape;

/* Thai, Lao, Khmer, Chinese and Japanese put no spaces between words, which have about two characters. */
static bool is_unspaced(int32_t code) {
    return (code >= 0xe00 && code <= 0xeff) || (code >= 0x1780 && code <= 0x17ff) || (code >= 0x3040 && code <= 0x9fff);
}

static bool ends_sentence(int32_t code) {
    return code == '.' || code == '!' || code == '?' || code == 0x3002 || code == 0xff01 || code == 0xff1f ||
           code == 0x964 || code == 0x61f;
}

static text_shape shape_of(text_span text) {
    text_shape shape = {0};
    for (size_t at = span_skip_spaces(text, 0); at < text.size; at = span_skip_spaces(text, at)) {
        const size_t start = at;
        bool has_letter = false, has_digit = false;
        int32_t last = 0;
        while (at < text.size && !is_python_space(unicode_at(text.text, at))) {
            last = unicode_next(text.text, &at);
            shape.half_words += is_unspaced(last);
            has_letter |= !is_unspaced(last) && (unicode_classes[last] & UNICODE_LETTER);
            has_digit |= unicode_classes[last] & UNICODE_NUMBER;
        }
        shape.half_words += has_letter && !has_digit ? 2 : 0;
        shape.pieces++;
        shape.longest_piece_bytes = MAX(shape.longest_piece_bytes, at - start);
        const bool is_abbreviation =
            last == '.' && at - start <= strlen("Corp.") && isupper((unsigned char)text.text[start]);
        shape.ends_sentence = ends_sentence(last) && !is_abbreviation && (shape.pieces > 1 || last > 0x7f);
    }
    shape.has_break = memchr(text.text, '\n', span_trimmed_size(text));
    return shape;
}

static bool is_url(text_span text) {
    const char *mark = memmem(text.text, MIN(text.size, 16), "://", 3);
    return mark && mark > text.text && !memchr(text.text, ' ', (size_t)(mark - text.text));
}

bool metadata_is_text(const char *name, text_span text) {
    unicode_prepare();
    if (is_url(text) && !memchr(text.text, ' ', text.size) && !memchr(text.text, '\n', span_trimmed_size(text)))
        return true;
    if (text.size > LINE_BYTES)
        return !span_trimmed_size(text);
    const text_shape shape = shape_of(text);
    const bool is_title = field_is_among(name, TITLE_NAMES) || text_ends(name, "_title") || text_ends(name, "_name") ||
                          text_ends(name, "url");
    const size_t most_words = is_title || field_is_among(name, DESCRIBING_NAMES) ? PHRASE_WORDS : TAG_WORDS;
    return !shape.has_break && (is_title || !shape.ends_sentence) && shape.half_words <= 2 * most_words &&
           shape.pieces <= 2 * most_words && shape.longest_piece_bytes <= WORD_BYTES;
}

bool metadata_is_never(const char *name, bool in_chat) {
    return field_is_among(name, CONTENT_NAMES) || (in_chat && field_is_among(name, MEDIA_NAMES));
}
