#include "messages.h"

#include "parallel/summary_json.h"

static const char *const order_names[ORDER_KINDS] = {
    [ORDER_NONE] = "none", [ORDER_COMPUTE] = "compute", [ORDER_APPLY] = "apply", [ORDER_HAND_OVER] = "hand_over",
    [ORDER_LEND] = "lend", [ORDER_ADOPT] = "adopt",     [ORDER_END] = "end"};

static void write_contribution(json_t *fields, const swarm_contribution *given) {
    json_t *summary = summary_to_json(&given->sums), *sums = json_object_get(summary, "sums");
    if (given->kind == CONTRIBUTES_CHANGE) {
        json_object_update_new(fields,
                               json_build("{s{sO} sI}", "contribution", "sums", sums, "change_at", given->change_at));
    } else {
        json_object_update_new(sums, json_build("{si so}", "batches", 1, "square_sum", json_figure(given->square_sum)));
        json_object_update_new(fields, json_build("{s{sO sb ss*}}", "contribution", "sums", sums, "ends_epoch",
                                                  given->ends_epoch, "left_out", given->left_out));
    }
    json_decref(summary);
}

static json_t *take_results(swarm_results *results) {
    json_t *fields = json_build("{so*}", "layout", results->layout);
    if (results->contribution.kind != CONTRIBUTES_NOTHING)
        write_contribution(fields, &results->contribution);
    if (results->has_lent)
        json_object_update_new(fields, json_build("{s{sI sI} sI}", "lent", "updates", results->lent.updates, "skipped",
                                                  results->lent.skipped, "lent_at", results->lent.at));
    summary_free(&results->contribution.sums);
    *results = (swarm_results){0};
    return fields;
}

static order_kind read_kind(const json_t *message) {
    for (order_kind kind = 0; kind < ORDER_KINDS; kind++)
        if (text_equal(json_get_text(message, "order"), order_names[kind]))
            return kind;
    return ORDER_NONE;
}

/* Takes over the message. */
static swarm_order read_order(json_t *message, size_t task_count) {
    const json_t *state = json_object_get(message, "state");
    swarm_order order = {.kind = read_kind(message),
                         .votes = votes_from_json(json_object_get(message, "sums")),
                         .peers = json_get_integer(message, "peers", 1),
                         .keeps_loan = json_get_flag(message, "keeps_loan"),
                         .drifted = json_get_flag(message, "drifted"),
                         .data_rank = json_get_integer(message, "seat", 0),
                         .first_row = json_get_integer(message, "first_row", 0),
                         .head = json_object_get(message, "head"),
                         .round_peers = json_get_integer(message, "members", 1),
                         .own_rows = json_get_integer(message, "own_rows", 0),
                         .sent_bytes = json_get_integer(message, "sent_bytes", 0),
                         .state = {.at = json_get_integer(message, "state_at", -1),
                                   .updates = MAX(json_get_integer(state, "updates", 0), 0),
                                   .skipped = MAX(json_get_integer(state, "skipped", 0), 0)},
                         .message = message};
    if (order.kind == ORDER_APPLY || order.kind == ORDER_ADOPT)
        message_take(message, "{s{sI}}", "head", "step", &order.step);
    if (order.kind == ORDER_APPLY) {
        json_t *verdict;
        message_take(message, "{so}", "verdict", &verdict);
        order.verdict = verdict_from_json(verdict, task_count);
    }
    return order;
}

swarm_order swarm_order_ask(averager_client *averager, const swarm_question *question, swarm_results *results) {
    json_t *fields = take_results(results);
    json_object_update(fields, (json_t *)question->saved);
    json_object_update_new(fields, json_build("{so ss sI sf}", "sums", votes_to_json(question->votes), "weights_hash",
                                              question->weights_hash.text, "local_steps", question->local_steps, "clip",
                                              question->clip));
    return read_order(averager_client_ask_sums(averager, "next", "order", question->step, fields),
                      question->task_count);
}

void swarm_order_free(swarm_order *self) {
    summary_free(&self->verdict.total);
    json_decref(self->message);
}
