/* `gradpipe export`: a model folder from any checkpoint of a run. */
#pragma once

#include "base/json.h"
#include "formats/dtype.h"

int export_main(int argc, char **argv);

/* Writes a run's final/ or best/ from a checkpoint, as model_export does. */
bool export_stamped(const char *checkpoint, const char *out, dtype type, const json_t *stamp, error *err);
