/* An endpoint of a link between hosts, as users and peers write it: tcp://HOST:PORT. */
#pragma once

#include "base/error.h"

typedef struct {
    char host[256]; /* a name or an IPv4 address */
    int port;
} link_endpoint;

/* The error goes on from the key's name. */
bool link_endpoint_parse(const char *text, link_endpoint *out, error *err);
/* What link_listen takes for a host. A host's own name often resolves to a loopback address there, which nobody else
 * could reach, so a name other than localhost stands for all addresses. */
const char *link_listen_address(const char *host);
