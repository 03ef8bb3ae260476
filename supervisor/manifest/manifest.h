/* The manifest as it was written: sections, keys and edges, each with where it came from. What the keys mean is for the
 * stages to say. */
#pragma once

#include "base/text.h"

typedef struct {
    char *section, *key;
    char *value;  /* empty means the default */
    char *origin; /* "FILE:LINE", or "the command line" */
    bool overridden;
    bool inherited; /* from the run that is resumed */
    bool derived;   /* it is inherited, and a stage chose it */
} manifest_entry;

typedef struct {
    char *name, *origin;
} manifest_stage;

typedef struct {
    char *from, *to; /* `from` may be "*" */
    bool both_ways;
    char *origin;
} manifest_edge;

/* Empty when zeroed. */
typedef struct {
    char *path;
    VECTOR(manifest_entry) entries;
    VECTOR(manifest_stage) stages; /* those with a section or an edge, in order of appearance */
    VECTOR(manifest_edge) edges;
} manifest;

/* Without a [wiring] section, the standard edges apply. `path` names the text in messages. */
bool manifest_parse(manifest *self, const char *path, const char *text, size_t size, error *err);
/* `typed` is a file, or the bare name of a shipped manifest. */
bool manifest_read(manifest *self, const char *typed, error *err);
void manifest_free(manifest *self);

/* Takes over the entry's texts. It replaces one of the same key. */
void manifest_set(manifest *self, manifest_entry entry);
/* Applies one `section.key=value`. */
bool manifest_override(manifest *self, const char *assignment, error *err);

manifest_entry *manifest_find(const manifest *self, const char *section, const char *key);
/* NULL if the key is absent or empty. */
const char *manifest_value(const manifest *self, const char *section, const char *key);

/* Whether a section or a key may be called so. */
bool manifest_is_name(const char *text);
bool manifest_has_comment(const char *text);

/* Appends `key = value` so that it reads back the same. */
void manifest_write_entry(buffer *out, const char *key, const char *value);

/* The names of the shipped manifests, separated by commas. */
char *manifest_shipped_names(void);
