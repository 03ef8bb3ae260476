#include "reporting.h"

#include "base/clock.h"
#include "expert_load.h"
#include "inspect.h"
#include "stages/trainer/startup/startup.h"
#include "wire/events.h"

bool report_spikes(trainer *t, int64_t step, const data_batch *batch, const step_summary *total) {
    json_t *spikes = tasks_find_spikes(&t->tasks, total, t->state.run.task_losses);
    const bool skips = json_array_size(spikes) > 0 && t->settings.on_spike == SPIKE_SKIP;
    for (size_t i = 0; i < json_array_size(spikes); i++) {
        json_t *fields = json_build("{sI sb}", "step", step, "skipped", skips);
        json_object_update(fields, json_array_get(spikes, i));
        tasks_blame_records(&t->tasks, t->engine, batch, &t->averager_client, fields);
        report(&t->reporter, "spike", fields);
    }
    json_decref(spikes);
    return skips;
}

void report_start(trainer *t) {
    const device_settings *on = &t->engine->device->settings;
    const parameter_store *store = &t->engine->model->parameters;
    const layout_shape *shape = &t->layout.shape;
    json_t *fields =
        json_build("{sI sI sI sI si si ss ss so}", "step", t->state.run.step, "steps", t->steps, "parameters",
                   parameters_count(store, true), "trainable", parameters_count(store, false), "replicas",
                   layout_replica_in_run(&t->layout).size, "threads", on->threads, "kernels", on->table, "precision",
                   precision_name(on->precision), "device", json_text(placement_describe(&t->placement).text));
    json_object_update_new(fields, layout_describe(shape));
    json_object_update_new(fields, trainer_describe_savings(t));
    json_object_update_new(fields, trainer_describe_schedule(t));
    if (t->engine->device->traits.has_libraries)
        json_object_update_new(fields, json_build("{sb so}", "remakes", !t->plan_inputs.keeps_results, "libraries",
                                                  json_text(placement_libraries(&t->placement))));
    if (t->architecture.has.experts)
        json_object_set_new(fields, "active_parameters", json_integer(model_active_parameters(t->engine->model)));
    if (t->stage->hosts > 1)
        json_object_set_new(fields, "hosts", json_integer(t->stage->hosts));
    report(&t->reporter, "start", fields);
}

void report_tensors(trainer *t, int64_t step, const float *gradient, double targets) {
    json_t *tensors = inspect_tensors(&t->engine->model->parameters, t->layout.everyone, gradient, targets,
                                      &t->reporter.frozen_figures);
    report(&t->reporter, "inspect", json_build("{sI so}", "step", step, "tensors", tensors));
    interval_timer_restart(&t->inspecting);
}

static void pass_on_notices(trainer *t) {
    device *on = t->engine->device;
    for (char *notice; (notice = device_take_notice(on)); free(notice))
        if (t->layout.is_lead)
            event_warn(t->stage, "%s", notice);
        else
            text_print_line(stderr, "%s", notice);
}

static double take(double *seconds) {
    double taken = *seconds;
    *seconds = 0;
    return taken;
}

static void add_expert_load(trainer *t, int64_t step, const step_summary *total, json_t *record) {
    const model *of = t->engine->model;
    if (!expert_load_is_known(of, total))
        return;
    json_object_update_new(record, expert_load_figures(of, total));
    if (expert_load_is_due(step, t->steps) || total->inspect)
        report(&t->reporter, "experts", expert_load_record(of, total, step));
}

json_t *report_step_fields(trainer *t, step_facts *facts, const step_verdict *verdict, double start_time) {
    pass_on_notices(t);
    if (t->layout.is_lead)
        profiling_end(&t->profiling, t->engine->device, t->stage, facts->step);
    facts->counts_kernel_calls = t->engine->device->traits.has_libraries;
    facts->peak_flops =
        placement_peak_flops(&t->placement) * t->stage->hosts * t->stage->processes / t->placement.sharers;
    facts->loader_wait = take(&t->feed.waited_seconds);
    facts->averager_wait = take(&t->averager_client.waited_seconds);
    facts->trainers_wait = t->layout.all_trainers ? layout_take_waited_seconds(&t->layout) : -1;
    facts->logger_wait = take(&t->reporter.logger_wait);
    const double earlier_save_wait = take(&t->reporter.checkpointer_wait);
    facts->checkpointer_wait += earlier_save_wait;
    facts->seconds = clock_seconds() - start_time + facts->logger_wait + earlier_save_wait;
    json_t *record = record_of_step(facts, verdict, tasks_losses(&t->tasks, &verdict->total));
    json_object_set_new(record, "host_bytes",
                        json_integer(json_get_integer(record, "host_bytes", 0) / t->stage->hosts));
    remote_add_figures(&t->remote, record);
    add_expert_load(t, facts->step, &verdict->total, record);
    if (t->settings.speed_warmup != OPTION_UNSET)
        speed_note(&t->reporter.speed, record, t->settings.speed_warmup);
    return record;
}

void report_forget_waits(trainer *t) {
    t->feed.waited_seconds = t->averager_client.waited_seconds = 0;
    layout_take_waited_seconds(&t->layout);
    remote_drop_figures(&t->remote);
}
