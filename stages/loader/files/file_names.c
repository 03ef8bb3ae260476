#include "file_names.h"

#include <ctype.h>
#include <fnmatch.h>
#include <strings.h>

#include "base/words.h"
#include "stages/loader/readers/stream.h"

static const char *const split_words[SPLIT_COUNT] = {
    "train|training",
    "validation|validations|validate|validating|valid|val|dev",
    "test|tests|testing|eval|evals|evaluate|evaluation|evaluations|devtest|holdout|heldout",
};

/* What people join to a split's word without a mark, as in testdata and xtest. Any other letters make another word,
 * such as testament or contest. */
static const char joined_before[] = "data|dataset|my|new|final|full|mini|small|x|y";
static const char joined_after[] = "data|dataset|set|sets|split|file|files|examples|samples|cases|records|rows|text|"
                                   "texts|questions|prompts|pairs|corpus|images|labels";

/* Whether the file's name matches one of the globs in "a|b", in any letter case. */
static bool name_matches(const char *path, const char *globs) {
    EACH_WORD (word, size, globs) {
        char glob[64];
        snprintf(glob, sizeof glob, "%.*s", (int)size, word);
        if (fnmatch(glob, path_name(path), FNM_CASEFOLD) == 0)
            return true;
    }
    return false;
}

static bool has_folder(const char *path, const char *names) {
    for (const char *slash; (slash = strchr(path, '/')); path = slash + 1)
        if (text_is_among(path, (size_t)(slash - path), names))
            return true;
    return false;
}

static int split_of_word(const char *word, size_t size) {
    enum { LONGEST_JOINED = 9, LONGEST_WORD = 32 };
    for (size_t start = 0; size <= LONGEST_WORD && start < MIN(size, LONGEST_JOINED); start++) {
        if (start && !text_is_among(word, start, joined_before))
            continue;
        for (size_t end = size; end > start; end--) {
            if (end < size && !text_is_among(word + end, size - end, joined_after))
                continue;
            for (int split = 0; split < SPLIT_COUNT; split++)
                if (text_is_among(word + start, end - start, split_words[split]))
                    return split;
        }
    }
    return NAMES_NO_SPLIT;
}

static bool is_letter(char c) {
    return isalpha((unsigned char)c) || (unsigned char)c >= 0x80;
}

/* A word is a run of letters, which a capital after a small letter also ends, as in testData. */
static size_t word_bytes(const char *text, const char *end) {
    const char *at = text;
    while (at < end && is_letter(*at) && !(at > text && isupper((unsigned char)*at) && islower((unsigned char)at[-1])))
        at++;
    return (size_t)(at - text);
}

/* The inner name decides between the held-out splits. */
static int combined(int outer, int inner) {
    return inner == NAMES_NO_SPLIT || (inner == SPLIT_TRAIN && outer != NAMES_NO_SPLIT) ? outer : inner;
}

/* MNIST's t10k, and held-out or hold-out with any mark between the words. */
static bool starts_with_test_phrase(const char *text) {
    return strncasecmp(text, "t10k", 4) == 0 || fnmatch("h[eo]ld[-_. ]out*", text, FNM_CASEFOLD) == 0;
}

/* A folder such as train_test_split holds both kinds, and so says nothing of one file. */
static int split_of_part(const char *part, const char *end) {
    int split = NAMES_NO_SPLIT;
    bool has_train = false;
    for (size_t size; part < end; part += MAX(size, 1)) {
        size = word_bytes(part, end);
        const int named = starts_with_test_phrase(part) ? SPLIT_TEST : split_of_word(part, size);
        has_train |= named == SPLIT_TRAIN;
        split = combined(split, named);
    }
    return *end == '/' && has_train && split != SPLIT_TRAIN ? NAMES_NO_SPLIT : split;
}

int name_split(const char *path) {
    int split = NAMES_NO_SPLIT;
    for (const char *end;; path = end + 1) {
        end = strchrnul(path, '/');
        split = combined(split, split_of_part(path, end));
        if (!*end)
            return split;
    }
}

int name_split_of_image(const char *path) {
    int split = NAMES_NO_SPLIT;
    for (const char *end; (end = strchr(path, '/')); path = end + 1) {
        const bool may_be_class = !strchr(end + 1, '/');
        split = combined(split, may_be_class ? split_of_word(path, (size_t)(end - path)) : split_of_part(path, end));
    }
    return split;
}

bool name_is_of_train_and_valid(const char *path) {
    for (const char *at = path; (at = strcasestr(at, "train")); at++) {
        const char *word = at + strlen("train"), *end = strchrnul(at, '/');
        word += word < end && strchr("_-+ ", *word);
        const size_t size = word_bytes(word, end);
        if ((at == path || !is_letter(at[-1])) && text_is_among(word, size, "val|valid|validation") &&
            name_split(word + size) == NAMES_NO_SPLIT)
            return true;
    }
    return false;
}

const char *name_below_split(const char *path) {
    const char *end = strchr(path, '/');
    return end && strchr(end + 1, '/') &&
                   (split_of_part(path, end) != NAMES_NO_SPLIT ||
                    name_is_of_train_and_valid(path_format("%.*s", (int)(end - path), path).text))
               ? end + 1
               : path;
}

static bool has_ending(const char *path, const char *endings) {
    const char *dot = strrchr(path_name(path), '.');
    return dot && text_is_among(dot + 1, strlen(dot + 1), endings);
}

bool name_is_of_image(const char *name) {
    return has_ending(name, "jpg|jpeg|png|jpe|jfif|webp|bmp|gif|tif|tiff|heic|heif|avif|ppm|pgm|pbm|pnm|jp2|jxl|tga|"
                            "dcm|dng|cr2|nef|exr");
}

bool name_is_of_whole_set(const char *path) {
    const char *name = path_name(path), *end = name + strlen(name);
    for (size_t size; name < end; name += MAX(size, 1))
        if (size = word_bytes(name, end), text_is_among(name, size, "all|full|combined|merged|everything"))
            return true;
    return false;
}

bool name_is_of_shard(const char *path) {
    return name_matches(path, "*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*");
}

bool name_is_of_notes(const char *path) {
    const char *name = path_name(path);
    const bool is_prose = !strchr(name, '.') || has_ending(name, "md|txt|rst|cff|bib|html|pdf");
    return (is_prose &&
            text_is_among(name, strcspn(name, "."),
                          "readme|license|licence|copying|notice|citation|changelog|dataset_card|datasheet")) ||
           text_is_among(name, strlen(name),
                         "config.json|dataset_info.json|dataset_infos.json|dataset_dict.json|dataset-metadata.json|"
                         "state.json|croissant.json|dummy_data.zip|sample_submission.csv|_SUCCESS|_metadata|"
                         "_common_metadata|Thumbs.db|desktop.ini|MD5SUMS|SHA256SUMS") ||
           has_folder(path, "__MACOSX|__pycache__");
}

bool name_is_of_tooling(const char *path) {
    return has_ending(path, "py|sh|ipynb|yaml|yml|toml|ini|cfg|pipe|log|lock|dvc|md5|sha1|sha256|crc") ||
           name_matches(path, "Makefile|requirements.txt");
}

bool name_is_of_unfinished_download(const char *path) {
    return has_ending(path, "part|partial|crdownload|incomplete|aria2");
}

bool name_is_of_backup(const char *path) {
    return has_ending(path, "bak|backup|old|orig|save|swp|tmp") || name_matches(path, "*~|#*#|~$*|*.bak[0-9._-]*") ||
           has_folder(path, "backup|backups");
}

file_path name_of_original(const char *path) {
    static const char *const marks[] = {" - copy", " copy",   "_copy",   "-copy", ".copy", "_backup",
                                        "-backup", ".backup", " backup", "_bak",  "-bak",  "_old",
                                        "-old",    ".old",    "_orig",   ".orig", "-Copy1"};
    const char *dot = strrchr(path_name(path), '.');
    if (stream_is_named_compressed(path))
        return path_format("%.*s", (int)(dot - path), path);
    for (size_t i = 0; dot && i < COUNT(marks); i++) {
        const size_t size = strlen(marks[i]);
        if ((size_t)(dot - path) > size && strncasecmp(dot - size, marks[i], size) == 0)
            return path_format("%.*s%s", (int)(dot - size - path), path, dot);
    }
    return path_format("%s", "");
}

file_path name_ending(const char *path) {
    const char *name = path_name(path);
    const char *end = stream_is_named_compressed(name) ? strrchr(name, '.') : name + strlen(name);
    const char *dot = memrchr(name, '.', (size_t)(end - name));
    return path_format("%.*s", dot ? (int)(end - dot) : 0, dot ? dot : "");
}
