#include "settings.h"

#include "base/file.h"
#include "swarm.h"
#include "wire/link_endpoint.h"

#define AT(field) OPTION_AT(averager_settings, field)
const option averager_options[] = {
    {"run.key", AT(key), .resume = RESUME_FREE, .per_host = true, .local = true,
     .help = "A file from `gradpipe keygen`; only its holders may join."},
    {"run.steps", AT(steps), .min = 1, .max = 1e12, .clears = "run.epochs", .resume = RESUME_LENGTH,
     .help = "The run's length."},
    {"mode", AT(mode), .fallback = "sync", .choices = "sync|swarm|diloco", .training_only = true,
     .help = "sync is one fixed group. In a swarm, peers come and go, and average their gradients at every step; under "
             "diloco, their changes after local_steps. The other keys are for these two."},
    {"listen", AT(listen), .resume = RESUME_FREE, .training_only = true, .local = true,
     .help = "Where this peer takes connections, as tcp://HOST:PORT; 0.0.0.0 is every address. Unset, it only calls "
             "others."},
    {"announce", AT(announce), .resume = RESUME_FREE, .training_only = true, .local = true,
     .help = "What others dial to reach it, if that is not listen, as behind a forwarded port."},
    {"peers", AT(peers), .resume = RESUME_FREE, .training_only = true, .local = true,
     .help = "Endpoints of any members. It does not train until one answers, unless its own is among them. Unset, it "
             "founds the swarm."},
    {"min_peers", AT(min_peers), .min = 1, .max = MOST_PEERS, .resume = RESUME_FREE, .training_only = true,
     .help = "How many members, this one included, there must be before the first step; 1 unless set."},
    {"target_batch", AT(target_batch), .min = 1, .max = 1e12, .uses = "run.key", .training_only = true,
     .help = "mode = swarm: the rows of all peers that make a step. Each contributes loader.batch at a time."},
    {"local_steps", AT(local_steps), .min = 1, .max = 1e9, .uses = "run.key", .training_only = true,
     .help = "mode = diloco: the steps that each peer takes by itself between rounds."},
    {"outer_lr", AT(outer_lr), .min = 1e-9, .training_only = true,
     .help = "mode = diloco: the rate of the Nesterov step on the averaged change. Unset, it is 1, or 0.7 with a "
             "momentum."},
    {"outer_momentum", AT(outer_momentum), .max = 0.999, .training_only = true,
     .help = "mode = diloco: its momentum. Unset, it is 0, which is plain averaging, or 0.9 if outer_lr is set."},
    {"compress", AT(compress), .fallback = "none", .choices = CODEC_CHOICES, .resume = RESUME_FREE,
     .training_only = true,
     .help = "How sums travel: in blocks of 128 with one scale; what rounding leaves out goes with the next round."},
    {"peer_timeout", AT(peer_timeout), .resume = RESUME_FREE, .training_only = true,
     .help = "A time after which a silent peer counts as lost; 10s unless set. The swarm waits three times as long for "
             "one that is catching up."},
    {"join_timeout", AT(join_timeout), .resume = RESUME_FREE, .training_only = true,
     .help = "A time after which a peer that none of its peers answers gives up; 2m unless set."},
    {0},
};

static bool check_modes(const averager_settings *self, error *err) {
    enum { EITHER = MODE_SWARM | MODE_DILOCO };
    const struct {
        const char *key;
        bool is_set;
        int modes;
    } keys[] = {{"listen", self->listen, EITHER},
                {"announce", self->announce, EITHER},
                {"peers", self->peers.count, EITHER},
                {"min_peers", self->min_peers != OPTION_UNSET, EITHER},
                {"compress", self->compress != CODEC_NONE, EITHER},
                {"peer_timeout", self->peer_timeout.unit != EVERY_NEVER, EITHER},
                {"join_timeout", self->join_timeout.unit != EVERY_NEVER, EITHER},
                {"target_batch", self->target_batch != OPTION_UNSET, MODE_SWARM},
                {"local_steps", self->local_steps != OPTION_UNSET, MODE_DILOCO},
                {"outer_lr", self->outer_lr >= 0, MODE_DILOCO},
                {"outer_momentum", self->outer_momentum >= 0, MODE_DILOCO}};
    static const char *const names[] = {NULL, "swarm", "diloco", "swarm or diloco"};
    for (size_t i = 0; i < COUNT(keys); i++)
        if (keys[i].is_set && !(keys[i].modes & self->mode))
            return fail_key(err, keys[i].key, "is for averager.mode = %s", names[keys[i].modes]);
    return true;
}

static bool check_endpoint(const char *text, const char *key, error *err) {
    link_endpoint at;
    if (!link_endpoint_parse(text, &at, err))
        return blame(err, key);
    return text_equal(key, "listen") || !text_equal(at.host, ANY_ADDRESS) ||
           fail_key(err, key, "%s cannot be dialled; name the host", text);
}

static bool check_endpoints(averager_settings *self, error *err) {
    if (self->listen && text_starts(self->listen, "tcp://*:"))
        self->listen = text_format("tcp://" ANY_ADDRESS "%s", strrchr(self->listen, ':'));
    if (self->announce && !self->listen)
        return fail_key(err, "announce", "needs averager.listen, where those calls arrive");
    if (self->peers.count > MOST_PEERS)
        return fail_key(err, "peers", "has more than %d endpoints; a few are enough", MOST_PEERS);
    if (self->min_peers > 1 && !self->listen && !self->peers.count)
        return fail_key(err, "min_peers", "cannot be reached without averager.listen or averager.peers");
    EACH (each, &self->peers)
        if (!check_endpoint(*each, "peers", err))
            return false;
    return (!self->listen || check_endpoint(self->listen, "listen", err)) &&
           (!self->announce || check_endpoint(self->announce, "announce", err));
}

static bool settle_time(interval *time, double usual_seconds, const char *key, error *err) {
    if (time->unit == EVERY_NEVER && time->length == 0)
        *time = (interval){EVERY_SECONDS, usual_seconds};
    return (time->unit == EVERY_SECONDS && time->length >= 1) || fail_key(err, key, "must be a time of 1s or more");
}

bool settings_check(averager_settings *self, error *err) {
    if (!check_modes(self, err))
        return false;
    if (self->mode == MODE_SYNC)
        return true;
    if (self->mode == MODE_SWARM && self->target_batch == OPTION_UNSET)
        return fail_key(err, "target_batch", "is needed with mode = swarm: the rows of all peers that make a step");
    if (self->mode == MODE_DILOCO && self->local_steps == OPTION_UNSET)
        return fail_key(err, "local_steps", "is needed with mode = diloco: the steps between rounds");
    if (self->steps == OPTION_UNSET)
        return fail_key(err, "run.steps", "is needed in a swarm, whose peers need not have the same epochs");
    if (!self->key && (self->listen || self->peers.count))
        return fail_key(err, "run.key", "is needed in a swarm: a file from `gradpipe keygen`, the same on all peers");
    self->min_peers = MAX(self->min_peers, 1);
    return check_endpoints(self, err) && settle_time(&self->peer_timeout, 10, "peer_timeout", err) &&
           settle_time(&self->join_timeout, 120, "join_timeout", err);
}

/* The paper's momentum overshoots in a run of few rounds, and plain averaging has no such failure. */
void settings_settle_outer_step(averager_settings *self, stage *owner) {
    static const double PAPER_LR = 0.7, PAPER_MOMENTUM = 0.9;
    const char *lr = stage_trained_with(owner, "outer_lr"), *momentum = stage_trained_with(owner, "outer_momentum");
    const bool resumes = json_object_get(stage_fact(owner, "start"), "identity"); /* and must repeat that as it is */
    const bool is_open = self->outer_lr < 0 && self->outer_momentum < 0;
    if ((resumes || is_open) && text_equal(stage_trained_with(owner, "mode"), "diloco")) {
        /* A checkpoint that names no value was trained with the values of the DiLoCo paper. */
        if (self->outer_lr < 0 && !(lr && stage_is_reset(owner, "outer_lr")))
            self->outer_lr = lr ? strtod(lr, NULL) : PAPER_LR;
        if (self->outer_momentum < 0 && !(momentum && stage_is_reset(owner, "outer_momentum")))
            self->outer_momentum = momentum ? strtod(momentum, NULL) : PAPER_MOMENTUM;
    }
    if (self->outer_momentum < 0)
        self->outer_momentum = self->outer_lr >= 0 ? PAPER_MOMENTUM : 0;
    if (self->outer_lr < 0)
        self->outer_lr = self->outer_momentum > 0 ? PAPER_LR : 1;
    if (lr || !resumes)
        stage_resolve(owner, "outer_lr", "%s", figure_exact(self->outer_lr).text);
    if (momentum || !resumes)
        stage_resolve(owner, "outer_momentum", "%s", figure_exact(self->outer_momentum).text);
}

json_t *settings_fact(const averager_settings *self, bool in_swarm) {
    json_t *keys = !in_swarm                  ? NULL
                   : self->mode == MODE_SWARM ? json_build("{sI}", "target_batch", self->target_batch)
                                              : json_build("{sI sf sf}", "local_steps", self->local_steps, "outer_lr",
                                                           self->outer_lr, "outer_momentum", self->outer_momentum);
    return json_build("{sb sb so*}", "changes_gradients", in_swarm && self->mode == MODE_SWARM, "shares", true, "swarm",
                      keys);
}

void settings_add_terms(const averager_settings *self, json_t *terms) {
    static const char *const formats[] = {"none", "fp16", "int8"};
    json_object_update_new(terms, json_build("{ss ss ss}", "averager.mode",
                                             self->mode == MODE_SWARM ? "swarm" : "diloco", "averager.compress",
                                             formats[self->compress], "run.steps", figure_count(self->steps).text));
    json_object_set_new(terms, "averager.peer_timeout", json_string(figure_seconds(self->peer_timeout.length).text));
    json_t *fact = settings_fact(self, true), *value;
    const char *name;
    json_object_foreach (json_object_get(fact, "swarm"), name, value)
        json_object_set_new(terms, path_format("averager.%s", name).text,
                            json_string(figure_exact(json_number_value(value)).text));
    json_decref(fact);
}
