/* The secret that the hosts of a group share: one CURVE key pair, which both ends of every link use. Its file holds the
 * secret half, as 40 characters of Z85, and only its owner may read it. */
#pragma once

#include <stdint.h>

#include "base/error.h"

enum { LINK_KEY_BYTES = 32 };

typedef struct {
    uint8_t public_half[LINK_KEY_BYTES], secret_half[LINK_KEY_BYTES];
} link_key;

/* Refuses to replace a file. */
bool link_key_make(const char *path, error *err);
/* No error quotes the file's content. */
bool link_key_read(const char *path, link_key *out, error *err);
