/* The fuzz targets. Each takes any bytes, gives them to one parser, and uses what that accepts; a broken promise is a
 * failed CHECK. `make fuzz` runs them under libFuzzer (entry.c), and tests/unit/test_fuzz.c replays their seeds.
 *
 * A new target is a function in targets/, a name in the list below, and a folder of that name in seeds/. An input that
 * found a fault becomes a seed. */
#pragma once

#include "base/file.h"
#include "base/json.h"

/* clang-format off */
#define FUZZ_TARGETS(T) \
    T(manifest) T(message) T(safetensors) T(checkpoint) T(tokenizer) T(chat) T(data) T(idx) T(exif) T(step_line) \
    T(model) T(swarm) T(call) T(reply)
/* clang-format on */

/* `data` has no NUL after it. */
#define DECLARE_TARGET(name) void fuzz_##name(const char *data, size_t size);
FUZZ_TARGETS(DECLARE_TARGET)

typedef struct {
    const char *name;
    void (*run)(const char *data, size_t size);
} fuzz_target;

/* Ends with a NULL name. */
extern const fuzz_target fuzz_targets[];

/* Writes a file into the scratch folder of that name, which is removed at exit, and returns its path. */
file_path fuzz_write(const char *folder, const char *name, const void *bytes, size_t size);
file_path fuzz_write_json(const char *folder, const char *name, const json_t *value);

/* An integer field of an input, brought into 0 to `most`; 0 if there is none. */
int64_t fuzz_count(const json_t *object, const char *key, int64_t most);

/* Passes `ok` on, after checking that a refusal blames the input and says something. */
bool fuzz_accepted(bool ok, const error *err);

/* Appends `data` with one change drawn from `key`. A JSON object stays one: bytes changed blindly would seldom get past
 * its syntax. False, with nothing appended, for anything else. */
bool mutate_json(const char *data, size_t size, uint64_t key, buffer *out);
/* The same for any bytes. */
void mutate_bytes(const char *data, size_t size, uint64_t key, buffer *out);
