/* The keys by which a run read its data, for the commands that read data with its model: eval, predict and generate.
 * Nothing here names a command to run or a place to write, so it is safe to follow in somebody else's folder. */
#pragma once

#include "base/file.h"
#include "base/json.h"

#define FIELDS_FILE "gradpipe_fields.json"

typedef struct {
    json_t *values;   /* texts, by names such as loader.text_field; empty for weights that are from no run */
    file_path origin; /* the file that they are from */
    /* The run's folder; empty if the weights were moved out of it. They then know only their task, their fields and
     * their length. */
    file_path run;
} run_keys;

/* `folder` is a run, or any folder of weights. The caller releases `values`, even after a failure. */
bool run_keys_read(const char *folder, run_keys *out, error *err);
/* Gives the export of `source` a FIELDS_FILE, if the run named any fields. A stamp would make the export a run's own.
 */
bool run_keys_export(const char *source, const char *out, error *err);
