/* gradpipe-trainer: the model, the optimizer and the step. It reads no data file and writes nothing to disk. */
#include "generate.h"
#include "trainer.h"
#include "wire/events.h"

static trainer self;

#define AT(field) OPTION_AT(trainer_settings, field)
static const option options[] = {
    {"run.model", AT(model), .clears = "run.tokenizer", .resume = RESUME_CONTENT,
     .help =
         "A Hugging Face model folder or hub id, a checkpoint or a run folder; a config.json means random weights."},
    {"run.from", AT(from), .training_only = true,
     .help = "A checkpoint to branch from, or a run folder for its newest. Weights, optimizer state and step carry on, "
             "and the place in the data if that is the same."},
    {"run.seed", AT(seed), .fallback = "0", .help = "Decides the random weights, the split and the order of the rows."},
    {"run.device", AT(device), .fallback = "auto", .choices = "auto|cpu", .resume = RESUME_FREE,
     .help = "Where to compute."},
    {"replicas", AT(replicas), .fallback = "1", .min = 1, .max = 128, .resume = RESUME_FREE,
     .help = "Data-parallel copies on this host, each a process."},
    {"threads", AT(threads), .fallback = "auto", .min = 1, .max = 1024, .word = "auto", .resume = RESUME_FREE,
     .help = "CPU threads of each replica; auto shares out the cores."},
    {"kernels", AT(kernels), .fallback = "auto", .choices = "auto|avx2|sse2|onednn|ref", .resume = RESUME_FREE,
     .help = "The kernel table. auto takes onednn on processors with AVX-512, else the widest that runs; ref is the "
             "slow specification."},
    {"eval_every", AT(eval_every), .fallback = "never", .resume = RESUME_FREE, .training_only = true,
     .help = "How often to validate, besides before the first step and after the last."},
    {0},
};

static bool check(int64_t *processes, error *err) {
    *processes = self.settings.replicas;
    if (!self.settings.model && !self.settings.from)
        return fail_key(err, "run.model", "is needed: a model's folder, or a config.json for random weights");
    return optimizer_check(&self.settings.optimizer, err);
}

static bool run(stage *owner, error *err) {
    self.stage = owner;
    if (!trainer_start(&self, err))
        return false;
    if (!stage_command_is(owner, "eval"))
        return trainer_train(&self, err);
    trainer_evaluate_only(&self);
    return true;
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "trainer",
        .summary = "Runs the model and the optimizer, one process for each replica.",
        .options = (const option_group[]){{options, &self.settings},
                                          {schedule_options, &self.settings.schedule},
                                          {optimizer_options, &self.settings.optimizer},
                                          {0}},
        .ports = (const port_spec[]){{"batches", PORT_IN, .segment = false},
                                     {"gradients", PORT_BOTH, .segment = true, .lone_skips = true},
                                     {"snapshots", PORT_OUT, .segment = true},
                                     EVENTS_PORT,
                                     {0}},
        .commands = "run|check|data|eval",
        .facts = "model",
        .ranked = true,
        .tools = (const stage_tool[]){{"generate", generate_main}, {0}},
        .check = check,
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
