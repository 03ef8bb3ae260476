#include "metadata.h"

#include <ctype.h>
#include <math.h>

#include "base/hash.h"
#include "base/words.h"
#include "text/slices.h"

/* Under a name that ends with one of these words, a longer phrase still only describes the record. A title may even end
 * as a sentence does. */
#define TITLE_WORDS "title|name|author|authors|license|licence|publisher|journal|venue|filename|url"
#define DESCRIBING_WORDS                                                                                             \
    "source|dataset|origin|domain|category|categories|subcategory|topic|topics|subject|tag|tags|keywords|type|task|" \
    "genre|label|labels|section|path|file|meta|metadata|date|time|timestamp|location|id|ids|uid|uuid|hash|digest|"   \
    "model|version"

/* These make content of any name that ends with them, such as correct_answer. */
#define CONTENT_WORDS                                                                                             \
    "prompt|question|questions|instruction|instructions|passage|hint|hints|choice|choices|option|options|answer|" \
    "answers|solution|solutions|explanation|rationale|distractor|distractors|equation|candidates|alternatives"
#define CONTENT_NAMES                                                                                               \
    "text|sentence|content|body|input|inputs|query|problem|context|document|story|background|evidence|constraint|"  \
    "persona|code|schema|table|formula|steps|completion|output|outputs|response|responses|result|target|targets|"   \
    "answer_key|answerkey|ground_truth|ans|ending|endings|opa|opb|opc|opd|a|b|c|d|e|summary|translation|reasoning|" \
    "reasoning_content|thinking|thought|cot|system|sys|system_message|history|messages|conversations|conversation|" \
    "tools|functions|tool_calls|function_call|refusal|premise|hypothesis|text_pair|seq_lengths|train_detail|"       \
    "chosen|rejected"
#define INSTRUCTION_NAMES "prefix|task_prefix|target_language|target_lang|tgt_lang|to_language|output_language"
#define INSTRUCTION_VERBS                                                                                         \
    "translate|summarize|summarise|rewrite|paraphrase|correct|fix|explain|classify|extract|convert|write|answer|" \
    "simplify"
#define MEDIA_NAMES "image|images|audio|audios|video|videos"

/* Names that end with these tell who or where a record is from. */
#define ORIGIN_WORDS                                                                                                  \
    "user|username|handle|by|creator|owner|annotator|worker|reviewer|speaker|site|host|subreddit|repo|slug|key|city|" \
    "country|lang|language"
/* These are no task's input, even where they are all that differs beside the answer: names that end with one of
 * BOOKKEEPING_WORDS, and paths that have one of MEASURE_WORDS anywhere. */
#define BOOKKEEPING_WORDS                                                                                             \
    "id|ids|uid|uuid|guid|qid|idx|index|no|nr|row|line|sample|seed|hash|digest|md5|sha|sha1|sha256|checksum|doi|url|" \
    "link|permalink|path|file|filename|slug|version|date|time|timestamp|ts|at|utc|created|updated|tag|tags|category|" \
    "categories|subcategory|author|authors|user|username|handle|by|creator|owner|annotator|worker|reviewer|site|"     \
    "host|subreddit|repo|dataset|license|licence|publisher|model|agent|ip"
#define MEASURE_WORDS                                                                                              \
    "score|scores|rating|ratings|reward|rewards|rank|quality|votes|upvotes|downvotes|ups|downs|likes|views|stars|" \
    "comments|retweets|count|length|len|tokens|chars|usage|latency|duration|cost|loss|perplexity|ppl|logprob|"     \
    "logprobs|confidence|weight|embedding|unnamed|index"
#define DATE_WORDS                                                                                                    \
    "jan|feb|mar|apr|may|jun|jul|aug|sep|sept|oct|nov|dec|january|february|march|april|june|july|august|september|"   \
    "october|november|december|mon|tue|wed|thu|fri|sat|sun|monday|tuesday|wednesday|thursday|friday|saturday|sunday|" \
    "am|pm"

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

static text_shape shape_of(text_slice text) {
    text_shape shape = {0};
    for (size_t at = slice_skip_spaces(text, 0); at < text.size; at = slice_skip_spaces(text, at)) {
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
    shape.has_break = memchr(text.text, '\n', slice_trimmed_size(text));
    return shape;
}

static bool is_url(text_slice text) {
    const char *mark = memmem(text.text, MIN(text.size, 16), "://", 3);
    return mark && mark > text.text && !memchr(text.text, ' ', (size_t)(mark - text.text));
}

/* As in 10.1016/S0140-6736(20)30183-5. */
static bool is_doi(text_slice text) {
    const char *number = text.text + (text.size > 4 && text_is_among(text.text, 4, "doi:") ? 4 : 0);
    const size_t digits = text_starts(number, "10.") ? strspn(number + 3, "0123456789") : 0;
    return digits >= 4 && number[3 + digits] == '/';
}

static bool is_link(text_slice text) {
    return (is_url(text) || is_doi(text)) && !memchr(text.text, ' ', text.size) &&
           !memchr(text.text, '\n', slice_trimmed_size(text));
}

/* As in x=1, f(x) or {a; b}. The = that pads Base64 is none. */
static bool has_code_punctuation(text_slice text) {
    while (text.size && text.text[text.size - 1] == '=')
        text.size--;
    for (size_t at = 0; at < text.size; at++)
        if ((text.text[at] && strchr("={};`^", text.text[at])) ||
            (at && (text.text[at] == '(' || text.text[at] == '[') && isalnum((unsigned char)text.text[at - 1])))
            return true;
    return false;
}

/* Of source_dataset, content-type or fileName. */
static const char *last_word(const char *name) {
    const char *word = name;
    for (const char *at = name; *at; at++)
        if (strchr("_- ", *at) || (islower((unsigned char)*at) && isupper((unsigned char)at[1])))
            word = at + 1;
    return word;
}

bool metadata_is_text(const char *name, text_slice text) {
    unicode_prepare();
    if (is_link(text))
        return true;
    if (text.size > LINE_BYTES)
        return !slice_trimmed_size(text);
    const text_shape shape = shape_of(text);
    const char *word = last_word(name);
    const bool is_title = field_is_among(word, TITLE_WORDS) || field_is_among(name, "user_agent|user-agent");
    const bool describes = is_title || field_is_among(word, DESCRIBING_WORDS) || field_is_among(name, "label_text");
    const size_t most_words = describes ? PHRASE_WORDS : TAG_WORDS;
    if (!describes && has_code_punctuation(text))
        return false;
    return !shape.has_break && (is_title || !shape.ends_sentence) && shape.half_words <= 2 * most_words &&
           shape.pieces <= 2 * most_words && shape.longest_piece_bytes <= WORD_BYTES;
}

bool metadata_may_vary(const char *name) {
    const char *word = last_word(name);
    return !field_is_among(word, "title") && (field_is_among(word, TITLE_WORDS "|" DESCRIBING_WORDS "|" ORIGIN_WORDS) ||
                                              field_is_among(name, "user_agent|user-agent|label_text"));
}

bool metadata_is_long(const char *name, text_slice text) {
    const char *word = last_word(name), *dot = memrchr(text.text, '.', text.size);
    const bool names_file = field_is_among(word, "file|filename|path|name") && dot &&
                            text.text + text.size - dot <= 5 && isalpha((unsigned char)dot[1]);
    if (names_file || is_link(text) || field_is_among(word, "author|authors|agent"))
        return false;
    for (size_t at = 0, size; at < text.size; at += size + 1) {
        size = MIN(strcspn(text.text + at, ",;|"), text.size - at);
        const text_slice item = {text.text + at, size};
        const text_shape shape = shape_of(item);
        if (shape.half_words > 2 * (size_t)TAG_WORDS || (shape.pieces > 1 && has_code_punctuation(item)))
            return true;
    }
    return false;
}

/* As in a7, user_name, a.org or qXbT. */
static bool is_identifier(text_slice piece) {
    for (size_t at = 0; at < piece.size; at++) {
        const unsigned char here = (unsigned char)piece.text[at];
        const unsigned char next = at + 1 < piece.size ? (unsigned char)piece.text[at + 1] : 0;
        if (isdigit(here) || (here && strchr("_/\\@.:", here) && isalnum(next)) || (islower(here) && isupper(next)))
            return true;
    }
    return false;
}

static bool is_date_word(text_slice piece) {
    char word[16];
    snprintf(word, sizeof word, "%.*s", (int)piece.size, piece.text);
    word[strcspn(word, ",.")] = '\0';
    return field_is_among(word, DATE_WORDS);
}

uint64_t metadata_hash_words(text_slice text) {
    bool has_digit = false;
    for (size_t at = 0; at < text.size; at++)
        has_digit |= isdigit((unsigned char)text.text[at]) != 0;
    uint64_t hash = 0;
    for (size_t at = 0; at < text.size;) {
        const char *space = memchr(text.text + at, ' ', text.size - at);
        const text_slice piece = {text.text + at, space ? (size_t)(space - text.text) - at : text.size - at};
        at += piece.size + 1;
        if (!is_identifier(piece) && shape_of(piece).half_words && !(has_digit && is_date_word(piece)))
            hash = hash_bytes(hash, piece.text, piece.size);
    }
    return hash;
}

bool metadata_may_be_input(const char *path, const char *name) {
    for (size_t size; *path; path += size + (path[size] != '\0')) {
        size = strcspn(path, "._-: ");
        if (text_is_among(path, size, MEASURE_WORDS))
            return false;
    }
    const char *word = last_word(name);
    return !field_is_among(word, BOOKKEEPING_WORDS "|" MEASURE_WORDS) && !text_starts(name, "column_") &&
           !(word > name && (text_starts(name, "num_") || text_starts(name, "n_")));
}

/* As in 2026-03-01, 1/3/2026 or 3 Mar 2026, perhaps with a time. */
static bool is_date(text_slice text) {
    size_t digits[3];
    const char *at = text.text;
    for (size_t i = 0; i < COUNT(digits); i++) {
        digits[i] = strspn(at, "0123456789");
        at += digits[i];
        at += digits[i] && *at && strchr("-/.", *at);
    }
    if (digits[1] && digits[1] <= 2 && digits[2] && MAX(digits[0], digits[2]) == 4)
        return true;
    for (size_t start = 0, size; start < text.size; start += size + 1) {
        size = MIN(strcspn(text.text + start, " "), text.size - start);
        if (is_date_word((text_slice){text.text + start, size}))
            return strpbrk(text.text, "0123456789") && text.size <= 40;
    }
    return false;
}

/* One word with a letter, such as ref-7, a.org or 0b6f3c1e. A sum such as 12-3 or 3x+1 is none. */
static bool is_id(text_slice text) {
    bool has_letter = false;
    for (size_t at = 0; at < text.size; at++) {
        const unsigned char here = (unsigned char)text.text[at];
        if (!isalnum(here) && !strchr("_-./\\@:#<>", here))
            return false;
        has_letter |= isalpha(here) != 0;
    }
    return has_letter && is_identifier(text);
}

bool metadata_is_no_input(const json_t *value) {
    if (!json_is_string(value))
        return json_is_boolean(value) || (json_is_real(value) && fabs(json_real_value(value)) < 1);
    const text_slice text = slice_trimmed((text_slice){json_string_value(value), json_string_length(value)});
    char *end;
    const double number = strtod(text.text, &end); /* a table's cell has no type */
    return (end == text.text + text.size && fabs(number) < 1 && strchr(text.text, '.')) || is_link(text) ||
           is_id(text) || is_date(text);
}

bool metadata_is_instruction(field item, const char *prompt_name) {
    const char *text = json_string_value(item.value);
    if (!text || !field_is_among(item.name, "task"))
        return text && field_is_among(item.name, INSTRUCTION_NAMES);
    const size_t verb = strcspn(text, " :");
    /* A bare `input` does not say what is to be done with it. */
    return (text[verb] && text_is_among(text, verb, INSTRUCTION_VERBS)) ||
           (field_is_among(prompt_name, "input") && metadata_hash_words((text_slice){text, strlen(text)}));
}

/* The bytes of the name without the number or letter of one among several, as in option1 or choice_b. */
static size_t stem_bytes(const char *name) {
    const char *word = last_word(name);
    size_t size = strlen(name);
    if (word > name && strlen(word) == 1)
        size--;
    while (size && strchr("0123456789_- ", name[size - 1]))
        size--;
    return size;
}

/* Such as "reasoning": "off", which tells how the answer was made. */
static bool is_reasoning_switch(field item) {
    const char *text = json_string_value(item.value);
    return field_is_among(item.name, "reasoning|thinking|cot") &&
           (json_is_boolean(item.value) ||
            (text && field_is_among(text, "on|off|true|false|yes|no|none|low|medium|high")));
}

bool metadata_is_never(field item, bool in_chat) {
    char stem[64];
    snprintf(stem, sizeof stem, "%.*s", (int)stem_bytes(item.name), item.name);
    const char *word = last_word(stem);
    const bool counts_or_flags =
        word > stem && (json_is_boolean(item.value) || text_starts(stem, "num") || text_starts(stem, "n_") ||
                        text_starts(stem, "is_") || text_starts(stem, "has_"));
    const bool is_numbered_letter = strlen(stem) == 1 && item.name[1]; /* c4 is no option */
    return (field_is_among(word, CONTENT_WORDS) && !counts_or_flags) ||
           (field_is_among(stem, CONTENT_NAMES) && !is_numbered_letter && !is_reasoning_switch(item)) ||
           (in_chat && field_is_among(item.name, MEDIA_NAMES));
}

bool metadata_is_heading(const char *name) {
    return field_is_among(name, "title|subject|headline|heading|review_title|review_headline|question_title");
}

bool metadata_is_aspect(const char *name) {
    return field_is_among(name, "aspect|aspect_term|aspect_category|target|entity|term|claim");
}
