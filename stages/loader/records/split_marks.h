/* A column such as `split` may say which records are held out. The loader takes whole files, so data in which such a
 * column names both training and held-out records is refused. */
#pragma once

#include "unused_fields.h"

/* Adds the record's marks that `*marks`, an object or NULL, lacks: from FIELD=SPLIT to the line. */
void split_marks_add(json_t **marks, const json_t *record, const field_account *account, int64_t line);

/* `marks` leads from FIELD=SPLIT to a {file, line}, and may be NULL. */
bool split_marks_check(const json_t *marks, error *err);
