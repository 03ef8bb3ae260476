/* JSON as Python and pandas write it: numbers that Jansson has no type for, and one value that holds all records. */
#pragma once

#include "stages/loader/records/fields.h"

/* As json_loadb, for any value. NaN and Infinity, which mark a missing cell, are null. A number too large for 64 bits
 * is a string of its digits, so that it and all others stay as they were written. A key that an object has twice is an
 * error, since one value would be lost. */
json_t *json_records_load(const char *text, size_t size, json_error_t *problem);

/* Whether the value is JSON text that holds such a number. */
bool json_has_huge_number(const json_t *text);
#define HUGE_ARGUMENT_CAUSE                                                                                       \
    "a tool call's arguments hold a number beyond 64 bits, which cannot be rendered as it is written; make it a " \
    "string"

/* For the only value of a file: a new array of the records that it holds, in any of pandas' layouts, as an object of
 * lists, or as its one list of objects. NULL if it is a record itself, or none of those. */
json_t *json_records_unwrap(const field_rules *rules, json_t *value);

/* Whether the text starts as Python prints a dictionary, or a list of them. */
bool json_is_python_literal(const char *text, size_t size);
#define PYTHON_LITERAL_ADVICE                                                                      \
    "is in Python's quoting, not JSON's; write it with json.dumps, or save the data with pandas' " \
    "to_json(orient=\"records\", lines=True)"
