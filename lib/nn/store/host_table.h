/* A frozen table that the device does not hold. The host looks a pass's rows up, and sends only those.
 *
 * Under TABLE_ON_HOST the table is loaded as any offloaded group is. Under TABLE_IN_FILES nothing is loaded: each row
 * is read from the model's files when it is needed, or drawn again if the weights are random. */
#pragma once

#include "formats/tensor_store.h"
#include "nn/store/parameters.h"

/* One of these two gives a table under TABLE_IN_FILES its rows. The first takes over `files`, which hold `tensor`. */
void host_table_read_from(const tensor_view *view, tensor_store *files, const stored_tensor *tensor);
void host_table_draw_from(const tensor_view *view, int64_t seed, float deviation);
void host_table_free(parameter_group *group);

/* Writes what gather_rows would to `out`, on the device, for `ids` on the host. If the files have changed since they
 * were opened, the process dies. */
void host_table_look_up(device *on, const parameter *table, held_range held, const int32_t *ids, int64_t count,
                        activation *out);
