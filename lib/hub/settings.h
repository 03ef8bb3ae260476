/* The environment variables of the hub, read as huggingface_hub reads them. One that is empty counts as unset. */
#pragma once

#include "base/file.h"

file_path hub_cache_root(void);
/* Without a slash at its end. */
file_path hub_endpoint(void);
/* The name of the variable that forbids the network, or NULL. */
const char *hub_offline_variable(void);
/* `*out` is the caller's, and NULL if there is no token. No message ever holds the token. */
bool hub_token(char **out, error *err);
/* A file of certificates to trust in place of the system's, or NULL. */
const char *hub_certificates(void);
/* How long the hub may stay silent while it is asked a question, or while it sends a file. */
long hub_timeout_seconds(bool for_file);
