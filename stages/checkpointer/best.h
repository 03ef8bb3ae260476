/* best/: the weights of the step that validated best, when that is not the run's last. */
#pragma once

#include "base/json.h"
#include "formats/dtype.h"

/* Call it with the header of the run's last snapshot, before final/ is written, so that a run which has its final/ has
 * its best/ too. It removes a best/ that the last step has overtaken. */
bool best_write(const char *run_folder, const json_t *header, const json_t *final_stamp, dtype type, error *err);
