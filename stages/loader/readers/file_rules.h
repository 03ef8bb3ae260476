/* What the user has said of how the files are written: loader.encoding, separator and quoting. */
#pragma once

typedef enum { QUOTING_AUTO, QUOTING_TRUE, QUOTING_FALSE } table_quoting;

typedef struct {
    const char *encoding; /* NULL for UTF-8 */
    char separator;       /* 0 follows the file */
    table_quoting quoting;
} file_rules;

#define ENCODING_ADVICE "save the file as UTF-8, or name its encoding, as in loader.encoding=windows-1252"
