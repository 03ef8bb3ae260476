/* An endpoint of a link between hosts, as users and peers write it: tcp://HOST:PORT. */
#pragma once

#include "base/text.h"

typedef struct {
    char host[256]; /* a name or an IPv4 address */
    int port;
} link_endpoint;

/* The error goes on from the key's name. */
bool link_endpoint_parse(const char *text, link_endpoint *out, error *err);
/* What link_listen takes for a host: the first IPv4 address that its name resolves to here. */
bool link_listen_address(const char *host, figure *address, error *err);
