/* One request to the hub, through libcurl, which is loaded on first use: it brings some thirty libraries with it, and
 * most runs need none of them. Redirects are followed. The token goes only to the endpoint's scheme, host and port. */
#pragma once

#include "base/file.h"

typedef struct {
    long status;                 /* 0 if nothing came */
    char code[64], message[256]; /* the hub's own name and words for an error */
    file_path next_page;         /* or empty */
    long retry_seconds;          /* that the hub asks for, or 0 */
    long limit_seconds;          /* until a rate limit that is used up starts anew, or 0 */
    bool had_token;
    bool transient; /* the failure may pass by itself */
} hub_reply;

typedef struct {
    const char *url;
    bool for_file;
    int64_t offset; /* of the first byte wanted; a status of 200, not 206, means that the body starts at 0 anyway */
    /* Gets the body of a successful reply, piece by piece. NULL asks for the headers alone. */
    bool (*take)(void *context, const hub_reply *reply, const char *bytes, size_t size, error *err);
    void *context;
} hub_request;

/* False unless a whole reply came with a status of 2xx. */
bool hub_http_get(const hub_request *request, hub_reply *reply, error *err);

/* Waits as long as is polite after that many failures in a row, or as long as the hub asks, which it says. */
void hub_http_back_off(const hub_reply *reply, int failures);

/* Percent-encodes. */
file_path hub_http_escape(const char *text, bool keep_slashes);
