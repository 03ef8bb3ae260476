/* A data file, read up to its records. The input is a letter for the kind of file, a letter for the task, a newline,
 * and the file. The records must be sound, and on_bad_record = skip must change nothing unless there is a bad one. */
#include "base/hash.h"
#include "stages/loader/readers/parse.h"
#include "tests/fuzz/fuzz.h"
#include "wire/batch.h"

enum { HEADING_BYTES = 3, VOCABULARY = 128256 };

typedef struct {
    uint64_t hash; /* of the ids, their labels and the records' borders */
    size_t bad_records;
} reading;

/* These last as long as the process. */
static parse_rules usual;
static token_encoder *encoder;
static class_list known_classes;

static void prepare(void) {
    static const class_list unknown;
    tokenizer *tokens;
    chat_template *chat;
    error err;
    CHECK(tokenizer_open("bytes", &tokens, &err) && chat_open(tokens, &chat, &err));
    usual = (parse_rules){tokens, chat, .classes = &unknown, .vocabulary = VOCABULARY};
    encoder = token_encoder_new(tokens);
    classes_add(&known_classes, "no");
    classes_add(&known_classes, "yes");
}

static const char *file_name(char letter) {
    return letter == 'c' ? "a.csv" : letter == 't' ? "a.tsv" : letter == 'j' ? "a.json" : letter == 'b' ? "a.bin" : "a";
}

static field_rules task_fields(char letter) {
    static char *text[] = {"body"}, *prompt[] = {"q"}, *response[] = {"a"}, *ignored[] = {"messages.note"};
    if (letter == 'n')
        return (field_rules){
            {text, 1, 1}, {prompt, 1, 1}, {response, 1, 1}, .ignored = {ignored, 1, 1}, .names_are_optional = true};
    return (field_rules){.classifies = letter == 'c' || letter == 'k',
                         .problem = letter == 'k' ? HEAD_MULTI_LABEL : HEAD_SINGLE_LABEL};
}

static void check_piece(const parse_rules *rules, const parsed_piece *parsed, reading *out) {
    CHECK(parsed->labels.count == parsed->ids.count);
    CHECK(parsed->label_texts.count == (rules->fields.classifies ? parsed->records.count : 0));
    for (size_t i = 0; i < parsed->ids.count; i++) {
        const int32_t id = parsed->ids.items[i], label = parsed->labels.items[i];
        CHECK(id >= 0 && id < VOCABULARY &&
              (rules->fields.classifies || label == LABEL_IGNORED || (label >= 0 && label < VOCABULARY)));
        out->hash = out->hash * 31 + ((uint64_t)id << 32 ^ (uint32_t)label);
    }
    int64_t start = 0, line = 0;
    EACH (record, &parsed->records) {
        CHECK(record->start >= start && record->start <= (int64_t)parsed->ids.count && record->line >= line);
        start = record->start, line = record->line;
        out->hash = hash_number(out->hash, (uint64_t)start);
    }
    EACH (text, &parsed->label_texts)
        CHECK(**text && text_valid_utf8(*text, strlen(*text)) == strlen(*text));
    out->bad_records += json_array_size(parsed->bad_records);
}

static bool read_records(const char *path, const parse_rules *rules, reading *out) {
    file_reader reader;
    error err = {0};
    bool ok = reader_open(&reader, path, rules->tokenizer, &rules->fields, &rules->files, &err);
    for (file_piece piece = {0}; ok && !piece.last && (ok = reader_next(&reader, &piece, &err));) {
        parsed_piece parsed;
        ok = parse_piece(rules, encoder, path, &piece, &parsed, &err);
        if (ok)
            check_piece(rules, &parsed, out);
        parsed_piece_free(&parsed);
        file_piece_free(&piece);
    }
    reader_close(&reader);
    CHECK(ok || text_starts(err.text, path));
    return fuzz_accepted(ok, &err);
}

void fuzz_data(const char *data, size_t size) {
    if (size < HEADING_BYTES)
        return;
    if (!encoder)
        prepare();
    const file_path path = fuzz_write("data", file_name(data[0]), data + HEADING_BYTES, size - HEADING_BYTES);
    parse_rules rules = usual;
    rules.fields = task_fields(data[1]);
    rules.classes = data[1] == 'k' ? &known_classes : usual.classes;
    reading stopping = {0}, skipping = {0};
    const bool is_clean = read_records(path.text, &rules, &stopping);
    rules.skips_bad_records = true;
    CHECK(is_clean == (read_records(path.text, &rules, &skipping) && !skipping.bad_records));
    CHECK(!is_clean || stopping.hash == skipping.hash);
}
