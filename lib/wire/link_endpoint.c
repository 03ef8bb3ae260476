#include "wire/link_endpoint.h"

#include <arpa/inet.h>
#include <netdb.h>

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

bool link_listen_address(const char *host, figure *address, error *err) {
    struct addrinfo *found;
    const int status =
        getaddrinfo(host, NULL, &(struct addrinfo){.ai_family = AF_INET, .ai_socktype = SOCK_STREAM}, &found);
    if (status != 0)
        return fail(err, ERR_INPUT, "cannot listen at %s: %s; 0.0.0.0 is every address of this host", host,
                    gai_strerror(status));
    inet_ntop(AF_INET, &((struct sockaddr_in *)found->ai_addr)->sin_addr, address->text, sizeof address->text);
    freeaddrinfo(found);
    return true;
}
