#include "rescue.h"

#include <unistd.h>

#include "base/clock.h"
#include "ending.h"
#include "stages/trainer/swarm/swarm_client.h"

/* A verdict that has reached some ranks is given this long to reach all, or their shards would be of different steps.
 */
static const double SETTLING_SECONDS = 0.5;
static const double STARVED_SECONDS = 1;

static bool all_trainers_are_left(const stage *owner) {
    const int stem = (int)(strrchr(owner->name, '.') - owner->name);
    for (int rank = 0; rank < owner->processes; rank++)
        if (stage_has_lost(owner, path_format("%.*s.%d", stem, owner->name, rank).text))
            return false;
    return true;
}

/* A GPU does nothing more once NCCL has lost a rank. */
static bool has_something_to_save(const trainer *t) {
    const bool needs_all =
        snapshots_are_sharded(&t->model_layout) || t->reducer.nccl || t->reducer.process_groups_use_nccl;
    return t->snapshots && t->saves_at_end && !t->state_is_changing && t->state.run.failed_in_a_row == 0 &&
           (!needs_all || all_trainers_are_left(t->stage));
}

static _Noreturn void save_and_exit(trainer *t) {
    t->stage->on_wait = NULL;
    if (has_something_to_save(t)) {
        if (t->swarm)
            swarm_client_return_to_shared_weights(t);
        ending_rescue(t);
    }
    _exit(0);
}

void rescue_if_asked(trainer *t) {
    if (t->stage->rescue && !snapshots_are_sharded(&t->model_layout))
        save_and_exit(t);
}

/* Only of a training batch: a checkpoint from the middle of an evaluation that then goes on would have it repeated. */
static bool is_starved(const trainer *t) {
    return !t->feed.awaits_held_out && text_equal(t->stage->waits_for, t->feed.loader->peers[0].name) &&
           clock_seconds() - t->stage->wait_start > STARVED_SECONDS;
}

static void on_wait(void *context) {
    trainer *t = context;
    rescue_if_asked(t);
    /* Shards that are in the middle of their update wait for each other, and get to its end. */
    if (t->stage->rescue && !t->state_is_changing && clock_seconds() - t->stage->wait_start > SETTLING_SECONDS)
        save_and_exit(t);
    if (t->snapshots && !t->swarm && !snapshots_are_sharded(&t->model_layout) && is_starved(t) &&
        steering_save_is_asked(&t->steering)) {
        loop_save(t, "scheduled");
        snapshots_await_saved(t->snapshots);
        steering_follow_save(&t->steering);
    }
}

void rescue_prepare(trainer *t) {
    t->stage->on_wait = on_wait;
    t->stage->wait_context = t;
}
