#include "wire/link_endpoint.h"

#include <arpa/inet.h>

#include "base/text.h"

bool link_endpoint_parse(const char *text, link_endpoint *out, error *err) {
    const char *host = text_starts(text, "tcp://") ? text + strlen("tcp://") : "";
    const size_t length = strspn(host, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_");
    const char *digits = host[length] == ':' ? host + length + 1 : "";
    const size_t count = strlen(digits); /* bounded, since peers pass endpoints on as they are written */
    const long number = count <= 5 && strspn(digits, "0123456789") == count ? strtol(digits, NULL, 10) : 0;
    if (length == 0 || length >= sizeof out->host || number < 1 || number > UINT16_MAX)
        return fail(err, ERR_INPUT, "must be tcp://HOST:PORT, with a name or an IPv4 address, not %s", text);
    snprintf(out->host, sizeof out->host, "%.*s", (int)length, host);
    out->port = (int)number;
    return true;
}

const char *link_listen_address(const char *host) {
    if (text_equal(host, "localhost"))
        return "127.0.0.1";
    return host && inet_pton(AF_INET, host, &(struct in_addr){0}) ? host : "*";
}
