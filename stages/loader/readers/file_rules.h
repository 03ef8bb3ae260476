/* What the user has said of how the files are written: loader.encoding, separator and quoting. */
#pragma once

#include <stdbool.h>

typedef enum { QUOTING_AUTO, QUOTING_TRUE, QUOTING_FALSE } table_quoting;

typedef struct {
    const char *encoding; /* NULL for UTF-8 */
    char separator;       /* 0 follows the file */
    table_quoting quoting;
    bool keeps_cells;      /* a table's records get `cells`, so that they can be written again */
    bool keeps_empty_rows; /* they are records too, so that answers line up with the table */
    const char *read_as; /* a file name whose ending says the format, in place of the real name and the text; or NULL */
} file_rules;

/* A format, which takes the spelling of the key `encoding`. */
#define ENCODING_ADVICE "save the file as UTF-8, or name its encoding, as in %s=windows-1252"
