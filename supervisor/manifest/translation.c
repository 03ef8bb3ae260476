#include "translation.h"

#include "base/words.h"

static const struct {
    const char *theirs, *advice;
} translations[] = {
    {"output_dir", "use run.dir"},
    {"model_name_or_path|model_name|base_model", "use run.model"},
    {"train_file|dataset_name|train_dataset", "use loader.data"},
    {"validation_file|eval_dataset", "use loader.valid"},
    {"dataset_text_field", "use loader.text_field"},
    {"num_train_epochs|num_epochs", "use run.epochs"},
    {"max_steps", "use run.steps"},
    {"seed|data_seed", "use run.seed"},
    {"per_device_train_batch_size|train_micro_batch_size_per_gpu|micro_batch_size",
     "use loader.micro_batch for the rows of a pass, and loader.batch for those of a whole step"},
    {"gradient_accumulation_steps", "use loader.batch, the rows of a whole step, from which accumulation follows"},
    {"train_batch_size|batch_size", "use loader.batch"},
    {"max_length|max_seq_length|block_size", "use loader.seq_len"},
    {"packing", "use loader.pack"},
    {"completion_only_loss|assistant_only_loss", "leave it out, since only answers are learned"},
    {"dataloader_drop_last", "use loader.drop_last"},
    {"dataloader_num_workers", "use loader.workers"},
    {"learning_rate", "use trainer.lr"},
    {"optim", "use trainer.optimizer"},
    {"adam_beta1|adam_beta2", "use trainer.betas=0.9,0.999, which has both"},
    {"adam_epsilon", "use trainer.eps"},
    {"weight_decay", "use trainer.weight_decay"},
    {"max_grad_norm|gradient_clipping", "use trainer.clip"},
    {"lr_scheduler_type", "use trainer.schedule"},
    {"warmup_steps", "use trainer.warmup"},
    {"warmup_ratio", "use a percentage, such as trainer.warmup=10%"},
    {"bf16", "use trainer.precision=bf16"},
    {"fp16", "use trainer.precision=fp16"},
    {"gradient_checkpointing", "use trainer.recompute"},
    {"label_smoothing_factor", "use trainer.label_smoothing"},
    {"eval_strategy|evaluation_strategy|eval_steps", "use trainer.eval_every"},
    {"save_strategy|save_steps", "use checkpointer.every"},
    {"save_total_limit", "use checkpointer.keep"},
    {"early_stopping_patience", "use trainer.patience"},
    {"load_best_model_at_end", "leave it out, since a run that validates writes best/ when an earlier step was better"},
    {"resume_from_checkpoint", "the same command resumes; to go on in a new folder, use run.from"},
    {"logging_steps", "leave it out, since every step is recorded"},
    {"report_to", "use logger.tensorboard, or add a logger of your own"},
    {"use_peft", "use trainer.tune=lora"},
    {"r|lora_rank", "use trainer.lora_r"},
    {"lora_alpha", "use trainer.lora_alpha"},
    {"lora_dropout", "use trainer.lora_dropout"},
    {"router_aux_loss_coef|output_router_logits", "use trainer.router_balance"},
    {"target_modules|lora_target_modules|target_parameters", "use trainer.lora_targets"},
    {"use_rslora", "use trainer.rslora"},
    {"use_dora", "use trainer.dora"},
    {"modules_to_save|lora_modules_to_save", "use trainer.train_modules"},
    {"rank_pattern", "use trainer.rank_pattern"},
    {"alpha_pattern", "use trainer.alpha_pattern"},
    {"ensure_weight_tying", "use trainer.ensure_weight_tying"},
    {"trainable_token_indices|add_special_tokens|resize_token_embeddings",
     "use run.add_tokens, which takes the tokens themselves"},
    {"load_in_4bit|bnb_4bit_quant_type|bnb_4bit_use_double_quant|prepare_model_for_kbit_training",
     "use trainer.quantize=nf4"},
    {"num_virtual_tokens", "use trainer.prompt_len"},
    {"zero_optimization.stage|zero_stage", "use trainer.zero"},
    {"offload_optimizer", "use trainer.offload=optimizer"},
    {"offload_param", "use trainer.offload=all"},
    {"initial_scale_power", "use trainer.loss_scale, which is the scale itself"},
    {"loss_scale_window", "use trainer.loss_scale_steps"},
    {"autotp_size", "use trainer.tensor_parallel"},
    {"nproc_per_node", "use trainer.replicas"},
    {"nnodes", "use run.hosts"},
    {"node_rank", "use run.host_rank"},
    {"master_addr|master_port", "use run.leader, as tcp://HOST:PORT"},
    {"max_restarts", "use run.max_restarts"},
};

const char *translation_advice(const char *name) {
    name += strspn(name, "-");
    char *plain = text_trimmed(name, strcspn(name, "="));
    for (char *dash = plain; (dash = strchr(dash, '-'));)
        *dash = '_';
    const char *advice = NULL;
    for (size_t i = 0; i < COUNT(translations); i++)
        if (text_is_among(plain, strlen(plain), translations[i].theirs))
            advice = translations[i].advice;
    free(plain);
    return advice;
}
