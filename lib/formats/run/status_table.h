/* A stage's own table in status.json, such as its peers or its servers, as `status` and `top` print it.
 *
 *     {"columns": [{"name": "peer"}, {"name": "last_contact", "unit": "seconds"}],
 *      "rows": [{"peer": "tcp://10.0.0.2:7000", "last_contact": 0.4}]}
 *
 * A number's `unit` is `count`, `share` (0 to 1), `bytes` or `seconds`; without one it has three digits. A column
 * may have a `title` in place of its name in capitals. */
#pragma once

#include "base/json.h"
#include "base/system/frame.h"

enum { STATUS_TABLE_MOST_COLUMNS = 16, STATUS_TABLE_MOST_ROWS = 1024 };

/* The titles and then each row, printable, with the columns aligned; nothing if it has no rows. Takes any value. */
text_list status_table_lines(const json_t *table);
/* The same with any number of columns, within `width`. Those that do not fit go on in a further table below, after an
 * empty line, and each table starts with the first column. */
text_list status_table_fitted(const json_t *table, int width);

/* For a run's state: whether its supervisor is still running, and its colour. */
bool status_is_live(const char *state);
ink status_ink(const char *state);
