#include "file_content.h"

#include "base/words.h"
#include "json_records.h"
#include "json_stream.h"

#define SAVE_AS_CSV "save each sheet as CSV UTF-8"
#define SAVE_AS_RECORDS "save it as JSON lines or Parquet"
#define MARK(text) text, sizeof(text) - 1

static const struct {
    const char *mark;
    size_t mark_bytes, offset;
    const char *endings; /* one of which the name must have too, or NULL */
    const char *what;
} formats[] = {
    {MARK("PK\3\4"), 0, ".xlsx|.xlsm|.xlsb", "an Excel workbook; " SAVE_AS_CSV},
    {MARK("PK\3\4"), 0, ".ods|.numbers", "a spreadsheet; " SAVE_AS_CSV},
    {MARK("PK\3\4"), 0, ".docx|.odt", "a word processor's document; save it as plain text"},
    {MARK("PK\3\4"), 0, NULL, "a zip archive, as an Excel workbook also is; unpack it, or " SAVE_AS_CSV},
    {MARK("\xd0\xcf\x11\xe0\xa1\xb1"), 0, NULL, "an Excel workbook or another Office file; " SAVE_AS_CSV},
    {MARK("ustar\00000"), 257, NULL, "a tar archive; unpack it, and name the folder"},
    {MARK("ustar  \0"), 257, NULL, "a tar archive; unpack it, and name the folder"},
    {MARK("7z\xbc\xaf"), 0, NULL, "a 7z archive; unpack it, and name the folder"},
    {MARK("%PDF-1."), 0, NULL, "a PDF; save its text as plain text"},
    {MARK("%PDF-2."), 0, NULL, "a PDF; save its text as plain text"},
    {MARK("{\\rtf1"), 0, NULL, "rich text; save it as plain text"},
    {MARK("SQLite format 3\0"), 0, NULL, "an SQLite database; export its table as CSV"},
    {MARK("ARROW1\0"), 0, NULL, "an Arrow file; " SAVE_AS_RECORDS ", with datasets' to_json or to_parquet"},
    {MARK("\xff\xff\xff\xff"), 0, ".arrow", "an Arrow file; " SAVE_AS_RECORDS ", with datasets' to_json or to_parquet"},
    {MARK("\x80"), 0, ".pkl|.pickle", "a pickle; " SAVE_AS_RECORDS},
    {MARK("\x93NUMPY"), 0, NULL, "a NumPy array; " SAVE_AS_RECORDS},
    {MARK("version https://git-lfs.github.com/spec/"), 0, NULL,
     "a Git LFS pointer, which stands for data that has not been downloaded; run `git lfs pull`"},
    {MARK("/annex/objects/"), 0, NULL,
     "a git-annex pointer, which stands for data that has not been downloaded; run `git annex get`"},
};

bool content_check_format(const char *path, const char *raw, size_t size, error *err) {
    for (size_t i = 0; i < COUNT(formats); i++)
        if (size >= formats[i].offset + formats[i].mark_bytes &&
            memcmp(raw + formats[i].offset, formats[i].mark, formats[i].mark_bytes) == 0 &&
            (!formats[i].endings || text_ends_in_word(path, formats[i].endings)))
            return fail(err, ERR_INPUT, "%s is %s", path, formats[i].what);
    return true;
}

/* One object may be a config among source code, unless it has a record's fields. Two are records of any fields. */
bool content_is_json(const field_rules *rules, const buffer *head) {
    const char *start = head->items + strspn(head->items, "[ \t\n");
    if (*start != '{' || start[1 + strspn(start + 1, " \t\n")] != '"')
        return json_is_python_literal(head->items, head->count) && strstr(head->items, "}\n{'");
    json_stream stream = {0};
    json_span span;
    if (!json_stream_next(&stream, head->items, head->count, false, &span))
        return true; /* a record that is longer than the head, or is cut short */
    json_error_t problem;
    json_t *first = json_records_load(head->items + span.start, span.end - span.start, &problem);
    json_t *inner = json_records_unwrap(rules, first);
    const char *next = head->items + span.end + strspn(head->items + span.end, ", \t\n");
    record_fields found;
    error ignored;
    const bool is_json = *next == '{' || rules->needs_no_response ||
                         fields_detect(rules, inner ? json_array_get(inner, 0) : first, &found, &ignored);
    json_decref(inner);
    json_decref(first);
    return is_json;
}
