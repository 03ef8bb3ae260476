#include "formats/run/run_records.h"

#include <stdio.h>

#include "formats/run/run_folder.h"

bool run_records_each(const char *folder, record_line_visitor *visit, void *context, error *err) {
    const file_path path = path_join(folder, RUN_METRICS);
    if (!path_exists(path.text))
        return true;
    if (!file_check_regular(path.text, err))
        return false;
    FILE *records = fopen(path.text, "re");
    if (!records)
        return fail_errno(err, ERR_SYSTEM, "reading %s", path.text);
    char *line = NULL;
    size_t room = 0;
    bool goes_on = true;
    for (ssize_t size; goes_on && (size = getline(&line, &room, records)) > 0;)
        goes_on = line[size - 1] != '\n' || visit(line, (size_t)size, context);
    const bool ok = !goes_on || feof(records) || fail_errno(err, ERR_SYSTEM, "reading %s", path.text);
    free(line);
    fclose(records);
    return ok;
}
