/* Stands in for two trainers whose passes take no time, so that the averager alone is measured. In each step both
 * write a gradient, meet, and announce it whole. The first appends the time until the verdict to a file. */
#include "base/clock.h"
#include "wire/events.h"

enum { FLOATS = 16 << 20 };

typedef struct {
    const char *records;
} source_settings;

static source_settings settings;
static const option options[] = {{"records", OPTION_AT(source_settings, records), .help = "The file to append to."},
                                 {0}};

static bool check(int64_t *processes, error *err) {
    *processes = 2;
    return settings.records || fail_key(err, "records", "must name a file");
}

/* False once the run is over. */
static bool ask(stage *self, port *averager, json_t *question) {
    port_send(averager, 0, question);
    json_t *answer = stage_receive(self, averager, NULL);
    json_decref(answer);
    return answer != NULL;
}

static bool run(stage *self, error *err) {
    port *averager = stage_port(self, "gradients");
    const int64_t bytes = FLOATS * (int64_t)sizeof(float);
    stage_ready(self, NULL);
    if (!segment_size(&averager->memory, bytes, err) || !segment_reserve(&averager->memory, 0, bytes, err))
        return false;
    FILE *records = fopen(settings.records, "ae");
    if (!records)
        return fail_key(err, "records", "must name a file that can be written");
    float *gradient = (float *)averager->memory.base;
    for (int64_t step = 1;; step++) {
        for (int64_t i = 0; i < FLOATS; i++)
            gradient[i] = (float)(step + self->rank);
        if (!ask(self, averager, message_new("share", step, json_build("{sI}", "round", 2 * step))))
            break;
        const double start = clock_seconds();
        port_send(
            averager, 0,
            message_new("bucket", step, json_build("{sI si si}", "round", 2 * step + 1, "first", 0, "count", FLOATS)));
        if (!ask(self, averager,
                 message_new(
                     "summary", step,
                     json_build("{sI s{si si} s{}}", "round", 2 * step + 1, "sums", "targets", 1, "loss", 0, "peaks"))))
            break;
        const double seconds = clock_seconds() - start;
        const float *sum = segment_view(&averager->peers[0].memory, 0, bytes);
        CHECK(sum && sum[0] == (float)(2 * step + 1) && sum[FLOATS - 1] == sum[0]);
        if (self->rank == 0)
            fprintf(records, "{\"event\": \"step\", \"step\": %" PRId64 ", \"seconds\": %.6f}\n", step, seconds);
        fflush(records);
    }
    fclose(records);
    return true;
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "gradient_source",
        .summary = "Has 64 MiB averaged again and again.",
        .options = (const option_group[]){{options, &settings}, {0}},
        .ports = (const port_spec[]){{"gradients", PORT_BOTH, .segment = true}, EVENTS_PORT, {0}},
        .commands = "run",
        .check = check,
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
