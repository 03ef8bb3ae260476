#include "base/clock.h"
#include "remote/directory.h"

static json_t *row_of_card(const char *endpoint, const server_card *card, const char *state) {
    json_t *row = json_build("{ss ss}", "server", endpoint, "state", state);
    if (card->layers.end)
        json_object_update_new(row, json_build("{ss ss}", "layers", layers_text(card->layers).text, "precision",
                                               precision_name(card->precision)));
    if (card->state == SERVER_SERVING)
        json_object_set_new(row, "tokens/s", json_figure(card->speed / (double)layer_count(card->layers)));
    return row;
}

static json_t *row_of_server(const known_server *server) {
    static const char *const status_names[] = {
        [SERVER_UNKNOWN] = "dialling", [SERVER_REFUSED] = "refused", [SERVER_ABSENT] = "absent"};
    const bool is_present = server->status == SERVER_PRESENT;
    json_t *row = row_of_card(server->endpoint, &server->card,
                              is_present ? server_state_name(server->card.state) : status_names[server->status]);
    if (server->heard_time > 0)
        json_object_update_new(row, json_build("{sf sf}", "ping_ms", 1000 * server->round_trip, "last_contact",
                                               clock_seconds() - server->heard_time));
    if (server->cause)
        json_object_set_new(row, "note", json_text(server->cause));
    return row;
}

static int by_layers(const void *a, const void *b) {
    const known_server *x = *(known_server *const *)a, *y = *(known_server *const *)b;
    const int64_t distance = x->card.layers.first - y->card.layers.first;
    return distance ? (int)distance : strcmp(x->endpoint, y->endpoint);
}

json_t *directory_table(const directory *self) {
    json_t *rows = json_array();
    if (self->own) {
        json_t *row = row_of_card(self->own_endpoint, self->own, server_state_name(self->own->state));
        json_object_set_new(row, "note", json_string("this one"));
        json_array_append_new(rows, row);
    }
    const known_server *sorted[DIRECTORY_MOST_SERVERS];
    size_t count = 0;
    EACH (each, &self->servers)
        if ((*each)->status != SERVER_ALIAS)
            sorted[count++] = *each;
    qsort(sorted, count, sizeof *sorted, by_layers);
    for (size_t i = 0; i < count; i++)
        json_array_append_new(rows, row_of_server(sorted[i]));
    holder_list serving = directory_holders(self, SERVER_SERVING);
    char *gaps = route_gaps(&serving, self->layers);
    if (gaps)
        json_array_append_new(rows, json_build("{ss ss}", "layers", gaps, "state", "missing"));
    free(gaps);
    free(serving.items);
    return json_build("{s[{ss} {ss} {ss} {ss} {ss} {ss} {ss ss} {ss}] so}", "columns", "name", "server", "name",
                      "layers", "name", "state", "name", "precision", "name", "tokens/s", "name", "ping_ms", "name",
                      "last_contact", "unit", "seconds", "name", "note", "rows", rows);
}
