#include "bottleneck.h"

#include <math.h>

static const double long_wait_seconds = 1, large_share = 0.05;

#define SAY(out, ...) snprintf((out)->text + strlen((out)->text), sizeof(out)->text - strlen((out)->text), __VA_ARGS__)

static bool is_out_of_action(const process_status *entry) {
    return entry->frozen || text_equal(entry->state, "restarting");
}

/* A stage that is out of action has not updated whom it waits for. A filter need not say whom it waits for at all. */
static const process_status *awaited_by(const run_status *now, const run_manifest *plan, const process_status *entry) {
    const process_status *feeder = run_status_find(now, run_manifest_feeder(plan, entry->name));
    if (is_out_of_action(entry))
        return NULL;
    return feeder && is_out_of_action(feeder) ? feeder : run_status_find(now, entry->waits_for);
}

static void say_condition(bottleneck *out, const process_status *entry) {
    if (is_out_of_action(entry))
        SAY(out, ", which is %s", entry->frozen ? "frozen" : "restarting");
    else if (entry->doing && !entry->waits_for)
        SAY(out, " (%s)", entry->doing);
}

/* An idle stage may wait for the trainer in turn, so the chain ends before it comes back on itself. */
static bottleneck follow_wait(const run_status *now, const run_manifest *plan, const process_status *trainer) {
    VECTOR(const process_status *) chain = {0};
    for (const process_status *next = trainer; next;) {
        PUSH(&chain, next);
        next = awaited_by(now, plan, next);
        EACH (seen, &chain)
            next = *seen == next ? NULL : next;
    }
    CHECK(chain.count > 0);
    const process_status *last = chain.items[chain.count - 1];
    bottleneck out = {.stage = last->name};
    SAY(&out, "%s holds the run back: %s has waited %s", last->name, trainer->name,
        figure_seconds(trainer->waited_seconds).text);
    for (size_t i = 1; i < chain.count; i++)
        SAY(&out, "%s for %s", i > 1 ? ", which waits" : "", chain.items[i]->name);
    say_condition(&out, last);
    free(chain.items);
    return out;
}

/* The trainer blames the loader for all its waiting for batches. With filters between them, the slow stage is the one
 * nearest to the trainer that has batches queued at its input. A filter need not report its queue, and then the answer
 * is uncertain. */
static const char *slow_feeder(const run_status *now, const run_manifest *plan, const char **or_else) {
    const process_status *slow = run_status_find(now, run_manifest_feeder(plan, "trainer"));
    for (size_t hops = 0; slow && hops < now->entries.count; hops++) {
        const process_status *before = run_status_find(now, run_manifest_feeder(plan, slow->name));
        if (!before)
            break;
        if (before->queue != 0 && !text_equal(slow->waits_for, before->name)) {
            *or_else = isnan(before->queue) ? ", or a stage before it," : "";
            break;
        }
        slow = before;
    }
    return slow ? slow->name : "loader";
}

/* `now` is NULL to judge the whole run. */
static bottleneck judge_waits(const history *past, const run_status *now, const run_manifest *plan) {
    double seconds = now ? past->recent_seconds : past->step_seconds, all = 0, most = 0;
    bottleneck out = {0};
    if (!(seconds > 0))
        return out;
    EACH (stage, &past->waits) {
        double share = fmin((now ? stage->recent : series_total(&stage->train).sum) / seconds, 1);
        all += share;
        out.stage = share > most && share >= large_share ? stage->name : out.stage;
        most = fmax(most, share);
    }
    if (!out.stage) {
        SAY(&out, "No stage %s the run back: the trainers %s %.1f%% of the step time", now ? "holds" : "held",
            now ? "compute" : "computed", 100 * fmax(1 - all, 0));
        return out;
    }
    const char *feeder = run_manifest_feeder(plan, "trainer"), *or_else = "";
    if (text_equal(out.stage, "loader") && now)
        out.stage = slow_feeder(now, plan, &or_else);
    else if (text_equal(out.stage, "loader") && feeder && !text_equal(feeder, "loader"))
        or_else = ", or a filter after it,";
    else if (text_equal(out.stage, "averager") && json_get_integer(past->start, "replicas", 1) > 1)
        or_else = ", or a slower replica,";
    else if (text_equal(out.stage, "server"))
        or_else = ", or the way to it,";
    SAY(&out, "%s%s %s the run back: the trainers %s for it %.0f%% of the step time", out.stage, or_else,
        now ? "holds" : "held", now ? "wait" : "waited", 100 * most);
    return out;
}

static bottleneck judge_start(const run_status *now) {
    bottleneck out = {0};
    EACH (entry, &now->entries)
        if (text_equal(entry->state, "starting") || is_out_of_action(entry))
            SAY(&out, "%s%s%s", *out.text ? ", " : "Waiting for ", entry->name, entry->frozen ? " (frozen)" : "");
    if (*out.text)
        SAY(&out, " to be ready");
    return out;
}

bottleneck bottleneck_now(const history *past, const run_status *now, const run_manifest *plan) {
    if (text_equal(now->state, "paused"))
        return (bottleneck){.text = "Paused; `gradpipe ctl RUN continue` goes on"};
    if (text_equal(now->state, "starting"))
        return judge_start(now);
    const process_status *longest = NULL;
    EACH (entry, &now->entries) {
        if (!process_is_of(entry->name, "trainer"))
            continue;
        if (is_out_of_action(entry)) {
            bottleneck out = {.stage = entry->name};
            SAY(&out, "%s holds the run back: it is %s", entry->name, entry->frozen ? "frozen" : "restarting");
            return out;
        }
        const process_status *awaited = awaited_by(now, plan, entry);
        if (awaited && awaited != entry && entry->waited_seconds >= long_wait_seconds &&
            (!longest || entry->waited_seconds > longest->waited_seconds))
            longest = entry;
    }
    return longest ? follow_wait(now, plan, longest) : judge_waits(past, now, plan);
}

bottleneck bottleneck_overall(const history *past, const run_manifest *plan) {
    return judge_waits(past, NULL, plan);
}
