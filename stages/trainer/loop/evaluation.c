#include "evaluation.h"

#include <math.h>

#include "formats/run/run_folder.h"
#include "stages/trainer/records/reporting.h"
#include "stages/trainer/records/scores.h"
#include "step.h"

/* The fields of an `eval` record; NULL if remote layers were waited for in vain. */
static json_t *evaluate(trainer *t, data_split split) {
    int64_t batches = t->held_out_batches[split], step = t->state.run.step;
    step_summary own = tasks_new_summary(&t->tasks);
    scores *scored = scores_new(&t->tuning, t->tasks.files, layout_replica_in_run(&t->layout).rank);
    feed_start_held_out(&t->feed, split, batches);
    for (int64_t number = 0; number < batches; number++) {
        stage_progress(t->stage, step, "evaluating batch %" PRId64 " of %" PRId64, number + 1, batches);
        fed_batch batch = feed_take(&t->feed, split, number);
        layout_meet(&t->layout);
        engine_run(t->engine, &batch.data, &(engine_job){t->micro_rows, .loss_scale = 1});
        layout_await(&t->layout);
        engine_collect(t->engine, &batch.data);
        tasks_add_sums(&t->tasks, t->engine, &batch.data, &own);
        if (t->layout.shape.tensor.rank == 0) /* the ranks of a replica see the same rows */
            scores_add(scored, t->engine, &batch.data);
        feed_release(&t->feed, &batch);
    }
    engine_tally tally = engine_take_tally(t->engine);
    step_summarize(t, &tally, &own);
    step_summary total = averager_client_total(&t->averager_client, step, split_names[split], own);
    json_t *fields = remote_read_votes(&t->remote, &total)
                         ? NULL
                         : record_of_evaluation(step, split, &total, t->tuning.classes != NULL,
                                                t->engine->metrics.items, tasks_losses(&t->tasks, &total));
    if (fields && isfinite(total.loss)) /* logits that are no numbers predict nothing */
        scores_report(scored, &t->averager_client, step, fields);
    scores_free(scored);
    summary_free(&total);
    report_forget_waits(t);
    return fields;
}

bool evaluation_command(trainer *t, error *err) {
    if (t->layout.shape.tensor.size > 1) /* no step is asked for, but the loader learns whose rows these are */
        feed_start_training(&t->feed, 0, NULL, 0);
    json_t *figures = evaluate(t, SPLIT_VALID); /* this command is never told to stop, so only a timeout abandons it */
    if (!remote_check_outcome(&t->remote, err))
        return false;
    json_object_del(figures, "step");
    json_object_del(figures, "split");
    stage_tell(t->stage, message_new("end", 0, json_build("{ss so}", "outcome", "finished", "report", figures)));
    return true;
}

/* Trainers that hold a model between them all take part. Others have the same weights as the lead, and only wait. */
static json_t *answer_samples(trainer *t) {
    if (!t->samples.shape.count || (!t->layout.is_lead && !t->layout.everyone))
        return NULL;
    layout_meet(&t->layout);
    json_t *records = samples_answer(&t->samples, t->engine->model, &t->engine->tape, t->stage, t->state.run.step);
    layout_await(&t->layout);
    engine_take_tally(t->engine); /* these passes belong to no step */
    report_forget_waits(t);
    return records;
}

bool evaluation_validate(trainer *t, bool trained) {
    run_state *run = &t->state.run;
    const bool has_rows = t->held_out_batches[SPLIT_VALID] > 0;
    if ((!has_rows && !t->samples.shape.count) || run->valid_step == run->step)
        return false;
    json_t *fields = has_rows ? evaluate(t, SPLIT_VALID) : NULL;
    if (has_rows && !fields)
        return false;
    json_t *answers = answer_samples(t);
    run->valid_step = run->step;
    run->valid_loss = json_get_figure(fields, "loss");
    if (fields)
        report(&t->reporter, "eval", fields);
    for (size_t i = 0; i < json_array_size(answers); i++)
        report(&t->reporter, "sample", json_incref(json_array_get(answers, i)));
    json_decref(answers);
    interval_timer_restart(&t->evaluating);
    bool best = trained && !json_get_flag(stage_fact(t->stage, "data"), "valid_is_training_data") &&
                isfinite(run->valid_loss) && !(run->valid_loss >= run->best_loss);
    if (best)
        run->best_loss = run->valid_loss;
    return best;
}

void evaluation_test(trainer *t) {
    run_state *run = &t->state.run;
    json_t *fields = t->held_out_batches[SPLIT_TEST] && run->test_step != run->step ? evaluate(t, SPLIT_TEST) : NULL;
    if (!fields)
        return;
    report(&t->reporter, "eval", fields);
    run->test_step = run->step;
}

/* Rank 0 has heard from the checkpointer, so the others go by what it finds. 0 if there is no best/. */
static int64_t agree_on_best_step(trainer *t) {
    json_t *stamp = t->layout.is_lead ? run_best_stamp(t->stage->folder) : NULL;
    const int64_t step =
        averager_client_sum(&t->averager_client, t->state.run.step, "best", "step", json_get_integer(stamp, "step", 0));
    json_decref(stamp);
    return step > 0 && step < t->state.run.step ? step : 0;
}

bool evaluation_test_best(trainer *t, error *err) {
    const int64_t step = t->held_out_batches[SPLIT_TEST] ? agree_on_best_step(t) : 0;
    if (!step)
        return true;
    t->stage->on_wait = NULL; /* nothing may save these weights as the last step's */
    if (!model_load_trained(t->engine->model, path_join(t->stage->folder, RUN_BEST).text, err))
        return wrap(err, "testing step %" PRId64 ", the best", step);
    engine_gather_weights(t->engine);
    json_t *fields = evaluate(t, SPLIT_TEST);
    if (!fields)
        return true;
    json_object_update_new(fields, json_build("{ss sI}", "split", "best_test", "best_step", step));
    report(&t->reporter, "eval", fields);
    return true;
}
