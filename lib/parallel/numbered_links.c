#include "parallel/numbered_links.h"

#include "base/clock.h"

bool numbered_listen(numbered_links *self, numbered_settings settings, const char *address, int *port_number,
                     error *err) {
    *self = (numbered_links){.rank = settings.rank,
                             .size = settings.size,
                             .session = text_copy(settings.session),
                             .key = *settings.key,
                             .hub = link_hub_new(settings.threads),
                             .hosts = NEW_ARRAY(numbered_link, settings.size)};
    *port_number = 0;
    return link_listen(&self->inbox, self->hub, &self->key, address, port_number, 0, err);
}

bool numbered_dial(numbered_links *self, int host, const char *endpoint, error *err) {
    return link_dial(&self->hosts[host].link, self->hub, &self->key, endpoint, 0, err);
}

void numbered_close(numbered_links *self) {
    for (int host = 0; host < self->size; host++)
        link_close(&self->hosts[host].link, 0);
    link_close(&self->inbox, 0);
    if (self->hub)
        link_hub_free(self->hub);
    free(self->hosts);
    free(self->session);
}

void numbered_send(numbered_links *self, int host, const char *type, json_t *fields, const void *payload,
                   size_t bytes) {
    numbered_link *to = &self->hosts[host];
    json_t *message = message_new(type, 0, fields);
    json_object_update_new(
        message, json_build("{ss si sI}", "session", self->session, "host", self->rank, "sequence", ++to->sent));
    link_send(&to->link, NULL, message, payload, bytes);
    to->sent_time = clock_seconds();
}

/* -1 if it is from no other host of this session. */
static int sender_of(const numbered_links *self, const json_t *message) {
    const int64_t host = json_get_integer(message, "host", -1);
    const bool belongs = text_equal(json_get_text(message, "session"), self->session) && host >= 0 &&
                         host < self->size && host != self->rank;
    return belongs ? (int)host : -1;
}

bool numbered_receive(numbered_links *self, parcel **got, int *host, error *err) {
    while ((*got = link_receive(&self->inbox)) && (*host = sender_of(self, (*got)->message)) < 0)
        parcel_free(*got);
    if (!*got)
        return true;
    numbered_link *from = &self->hosts[*host];
    from->heard_time = clock_seconds();
    if (json_get_integer((*got)->message, "sequence", 0) == ++from->heard)
        return true;
    parcel_free(*got);
    *got = NULL;
    return fail(err, ERR_SYSTEM, "the link from host %d broke, and lost a message", *host);
}
