/* Cutting a corpus into rows visits every record. For a large one the result is kept beside the token cache, so that a
 * resume or restart only maps it. */
#pragma once

#include "stages/loader/order/rows.h"
#include "wire/stage.h"

/* As row_set_new, but the set lasts as long as the process. A file that is damaged, or cannot be written, costs time
 * and nothing else. */
row_set row_cache_get(stage *owner, const char *folder, const corpus *data, const row_selection *selection,
                      const row_rules *rules);
