/* The prompt or the answer of a `sample` record, which may hold anything that a model can write. */
#pragma once

#include "base/json.h"
#include "base/text.h"

/* Its first lines, at least one, each printable and with tabs as spaces. Together they have at most `most_bytes`. */
text_list sample_lines(const json_t *text, size_t most_lines, size_t most_bytes, bool *is_cut);
