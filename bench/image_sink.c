/* Stands in for a vision trainer that takes no time, so that the loader alone is measured. It asks for batches as a
 * trainer does, and appends a record to a file as each comes. */
#include "base/clock.h"
#include "wire/batch.h"
#include "wire/events.h"

enum { SLOTS = BATCH_SLOTS - 2 };

typedef struct {
    const char *records;
} sink_settings;

static sink_settings settings;
static const option options[] = {{"records", OPTION_AT(sink_settings, records), .help = "The file to append to."}, {0}};

static void ask(port *loader, int64_t step) {
    port_send(loader, 0, message_new("want", step, json_build("{ss sI}", "split", "train", "slot", step % SLOTS)));
}

static bool run(stage *self, error *err) {
    stage_publish(self, "model",
                  json_build("{sb si si si si si}", "images", true, "vocabulary", 0, "max_positions", 0, "pass_tokens",
                             1, "pass_images", 1, "replicas", 1));
    const json_t *data = stage_fact(self, "data");
    const batch_schema schema = {data, .image_size = json_get_integer(data, "image_size", 0)};
    stage_ready(self, NULL);
    FILE *records = settings.records ? fopen(settings.records, "ae") : NULL;
    if (!records)
        return fail_key(err, "records", "must name a file that can be written");
    port *loader = stage_port(self, "batches");
    port_send(loader, 0, message_new("open", 0, json_object()));
    for (int64_t step = 1; step <= SLOTS; step++)
        ask(loader, step);
    for (json_t *batch; (batch = stage_receive(self, loader, NULL)); json_decref(batch)) {
        fprintf(records, "{\"event\": \"step\", \"step\": %" PRId64 ", \"rows\": %" PRId64 ", \"time\": %.6f}\n",
                message_step(batch), batch_view(batch, &loader->peers[0].memory, &schema).row_count,
                clock_unix_seconds());
        fflush(records);
        ask(loader, message_step(batch) + SLOTS);
    }
    fclose(records);
    return true;
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "image_sink",
        .summary = "Takes batches of images as fast as they come.",
        .options = (const option_group[]){{options, &settings}, {0}},
        .ports = (const port_spec[]){{"batches", .direction = PORT_IN}, EVENTS_PORT, {0}},
        .commands = "run",
        .facts = "model",
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
