/* The batch and the length of a run that was given none. They follow what is trained and how many rows there are, and
 * nothing of the layout or the machine. docs/training.md has the same table. */
#include "stages/loader/loader.h"

/* An epoch should have this many steps before the batch grows. */
enum { STEPS_AN_EPOCH = 50 };
/* A trained encoder's accuracy rises for about so many epochs, unless there are records for so many steps anyway. */
enum { ENCODER_EPOCHS = 5, ENCODER_ENOUGH_STEPS = 5000 };

typedef struct {
    int64_t least_batch, most_batch;
    int64_t wanted_steps, most_epochs; /* small data is repeated until the run has about this many steps */
} sizing;

static bool tunes_trained_encoder(const loader *self) {
    const json_t *model = stage_fact(self->stage, "model");
    return self->settings.objective == OBJECTIVE_CLASSIFY && json_get_flag(model, "encoder") &&
           json_get_flag(model, "pretrained");
}

/* Only the steps wanted depend on `epoch_steps`. */
static sizing sizing_of(const loader *self, int64_t epoch_steps) {
    const json_t *model = stage_fact(self->stage, "model");
    const char *tune = json_get_text(model, "tune");
    const bool is_pretrained = json_get_flag(model, "pretrained");
    /* Nothing is known of what is learned or from how much, or there is nothing to learn. */
    if (!tune || self->settings.source || sources_are_synthetic(&self->settings.sources[SPLIT_TRAIN]))
        return (sizing){16, 16, 0, 1};
    if (self->settings.objective == OBJECTIVE_IMAGE) /* batch norm needs more than a few images */
        return is_pretrained ? (sizing){16, 64, 200, 10} : (sizing){16, 64, 2000, 30};
    if (text_equal(tune, "full") && !is_pretrained)
        return (sizing){4, 16, 1000, 10};
    if (text_ends(tune, "prompt"))
        return (sizing){4, 16, 200, 20};
    if (tunes_trained_encoder(self))
        return (sizing){8, 32, MAX(MIN(ENCODER_EPOCHS * epoch_steps, ENCODER_ENOUGH_STEPS), 120), 20};
    return self->settings.objective == OBJECTIVE_CLASSIFY ? (sizing){4, 16, 200, 10} : (sizing){4, 16, 50, 10};
}

void loader_settle_batch(loader *self, int64_t rows) {
    int64_t *batch = &self->settings.batch;
    if (*batch != OPTION_UNSET)
        return;
    const sizing usual = sizing_of(self, 0);
    const char *earlier = stage_is_reset(self->stage, "batch") ? NULL : stage_trained_with(self->stage, "batch");
    *batch = earlier ? strtoll(earlier, NULL, 10) : 0;
    if (*batch < 1 || *batch > MOST_BATCH_ROWS) {
        *batch = usual.most_batch;
        while (*batch > usual.least_batch && rows < *batch * STEPS_AN_EPOCH)
            *batch /= 2;
    }
    stage_resolve(self->stage, "batch", "%" PRId64, *batch);
}

void loader_settle_epochs(loader *self) {
    loader_settings *settings = &self->settings;
    if (settings->steps != OPTION_UNSET || settings->epochs != OPTION_UNSET)
        return;
    const int64_t steps = order_steps_through(&self->order, (order_place){1, 0}, 1);
    const sizing usual = sizing_of(self, steps);
    settings->epochs = MAX(MIN((usual.wanted_steps + steps / 2) / steps, usual.most_epochs), 1);
    stage_resolve(self->stage, "run.epochs", "%" PRId64, settings->epochs);
}
