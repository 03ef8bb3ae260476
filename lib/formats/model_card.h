/* The README.md of an exported folder, which the hub shows as its model card. Names and values that came from a user
 * stand only in indented code blocks, one to a line, so none is read as Markdown, HTML or YAML. */
#pragma once

#include "base/json.h"

#define MODEL_CARD "README.md"

/* Writes it into `draft`, which already has its config. `provenance` is run/provenance.h's, and may be outside data. */
bool model_card_write(const json_t *provenance, const char *draft, error *err);
/* The same for an adapter that is merged. Where `adapter` is an earlier export, its card still knows the training. */
bool model_card_write_merged(const char *adapter, const char *draft, error *err);
