/* gradpipe-trainer: the model, the optimizer and the step. It reads no data file and writes nothing to disk. */
#include "stages/trainer/commands/doctor.h"
#include "stages/trainer/commands/generate/chat.h"
#include "stages/trainer/commands/generate/generate.h"
#include "stages/trainer/commands/predict/predict.h"
#include "stages/trainer/loop/evaluation.h"
#include "stages/trainer/loop/scoring.h"
#include "stages/trainer/startup/startup.h"
#include "stages/trainer/swarm/swarm_client.h"
#include "wire/events.h"
#include "wire/prompts.h"

static trainer self;

#define AT(field) OPTION_AT(trainer_settings, field)
static const option options[] = {
    {"run.model", AT(model), .defines_weights = true, .clears = "run.tokenizer", .resume = RESUME_CONTENT,
     .help = "A Hugging Face model or adapter, as a folder or a hub id; a checkpoint or a run folder; a config.json "
             "means random weights."},
    {"run.from", AT(from), .training_only = true,
     .help = "A checkpoint to branch from, or a run folder for its newest. Weights, optimizer state and step carry on, "
             "and the place in the data if that is the same."},
    {"run.seed", AT(seed), .fallback = "0", .help = "Decides the random weights, the split and the order of the rows."},
    {"quantize", AT(quantize), .choices = QUANTIZE_CHOICES, .defines_weights = true, .peers_agree = true,
     .help =
         "nf4 holds the frozen layers in 4 bits, as QLoRA does. Unset or auto, the base is as its files have it, or "
         "as the adapter was tuned on it."},
    {"reduce", AT(reduce), .fallback = "auto", .choices = ROUTE_CHOICES, .resume = RESUME_FREE, .training_only = true,
     .local = true,
     .help = "How gradients and shards pass between trainers: through the host's shared memory, or by NCCL between "
             "GPUs. auto takes NCCL when each process has a GPU to itself, and neither for a lone one."},
    {"base_batch", AT(base_batch), .min = 1, .training_only = true, .peers_agree = true,
     .help = "The batch that lr, eps and betas were tuned for. With k = loader.batch / base_batch, they become lr x "
             "sqrt(k), eps / sqrt(k) and 1 - k (1 - beta)."},
    {"router_balance", AT(router_balance), .max = 1e6, .training_only = true, .peers_agree = true,
     .help = "The weight of a mixture's balancing loss, which is taken record by record. Unset, it is the config's "
             "router_aux_loss_coef when random weights are trained, and 0 for trained weights or an adapter."},
    {"eval_every", AT(eval_every), .resume = RESUME_FREE, .training_only = true,
     .help = "How often to validate, besides before the first step and after the last. Unset, it is ten times in a "
             "run, and at least every 1,000 steps, unless that would add over a quarter to its time."},
    {"patience", AT(patience), .min = 1, .resume = RESUME_LENGTH, .training_only = true,
     .help = "The run finishes early once this many scheduled validations in a row have brought no new lowest loss."},
    {"inspect_every", AT(inspect_every), .fallback = "never", .resume = RESUME_FREE, .training_only = true,
     .help = "How often to record the statistics of each tensor and of its gradient."},
    {"profile_every", AT(profile_every), .fallback = "never", .resume = RESUME_FREE, .training_only = true,
     .help = "How often to record a step's time by kernel. Such a step is a little slower, and has the same result."},
    {"speed_warmup", AT(speed_warmup), .resume = RESUME_FREE, .training_only = true,
     .help = "If set, the run ends with a `speed` record: the medians of time, memory and throughput over the steps "
             "after this many."},
    {"on_spike", AT(on_spike), .fallback = "log", .choices = "log|skip", .training_only = true,
     .help = "When a task's loss is over three times its last, the records that did it are logged; skip also leaves "
             "out the update."},
    {0},
};

static bool check_whole_matrices(error *err) {
    const layout_settings *given = &self.settings.layout;
    const char *key = given->tensor_parallel > 1 ? "tensor_parallel" : given->zero > 0 ? "zero" : NULL;
    return !key || optimizer_check_sharded(&self.settings.optimizer, err) || blame(err, key);
}

static bool check(int64_t *processes, error *err) {
    if (!self.settings.model && !self.settings.from)
        return fail_key(err, "run.model", "is needed: a model's folder, or a config.json for random weights");
    return optimizer_check(&self.settings.optimizer, err) && check_whole_matrices(err) &&
           loss_scale_check(&self.settings.loss_scale, err) && layout_check(&self.settings.layout, err) &&
           samples_check(&self.settings.samples, err) &&
           remote_check(&self.settings.remote, &self.settings.layout, err) &&
           placement_check(&self.settings.placement, &self.settings.layout, processes, err);
}

static bool run(stage *owner, error *err) {
    self.stage = owner;
    if (prompts_are_wanted(owner))
        return trainer_prepare_model(&self, false, err) && scoring_command(&self, err);
    if (!trainer_start(&self, err))
        return false;
    if (stage_command_is(owner, "eval"))
        return evaluation_command(&self, err);
    return loop_train(&self, self.swarm ? &swarm_loop : &synchronous_loop, err);
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "trainer",
        .summary = "Runs the model and the optimizer, in replicas x tensor_parallel processes.",
        .options = objective_add_options((const option_group[]){{options, &self.settings},
                                                                {placement_options, &self.settings.placement},
                                                                {layout_options, &self.settings.layout},
                                                                {tune_options, &self.settings.tune},
                                                                {sample_options, &self.settings.samples},
                                                                {remote_options, &self.settings.remote},
                                                                {schedule_options, &self.settings.schedule},
                                                                {optimizer_options(), &self.settings.optimizer},
                                                                {loss_scale_options, &self.settings.loss_scale},
                                                                {0}}),
        .ports = (const port_spec[]){{"batches", PORT_IN, .segment = false},
                                     {"gradients", PORT_BOTH, .segment = true, .lone_skips = true},
                                     {"snapshots", PORT_OUT, .segment = true},
                                     EVENTS_PORT,
                                     {0}},
        .commands = "run|check|data|eval",
        .facts = "model|export",
        .orders = "save|evaluate|pause|continue|finish_run|rescue",
        .spans_hosts = true,
        .ranked = true,
        .common_segment = true,
        .tools = (const stage_tool[]){{"generate", generate_main},
                                      {"chat", chat_main},
                                      {"predict", predict_main},
                                      {"doctor", doctor_main},
                                      {0}},
        .check = check,
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
