#include "answers.h"

#include "parallel/summary_json.h"
#include "wire/message.h"

static const json_t *question_of(const json_t *of_hosts, size_t host, size_t rank) {
    return json_array_get(json_array_get(of_hosts, host), rank);
}

json_t *answers_merge(const json_t *of_hosts, const json_t *own) {
    json_t *total = json_object();
    for (size_t host = 0; host < json_array_size(of_hosts); host++) {
        const json_t *lead = question_of(of_hosts, host, 0);
        if (!message_is(lead, json_get_text(own, "type")) || json_get_integer(lead, "step", -1) != message_step(own))
            protocol_broken("the trainers of host %zu are out of step with those of this one", host);
        for (size_t rank = 0; question_of(of_hosts, host, rank); rank++)
            summary_merge_json(total, question_of(of_hosts, host, rank));
    }
    return total;
}

json_t *answers_verdict(const json_t *of_hosts, const json_t *total, double square_sum) {
    const json_t *lead = question_of(of_hosts, 0, 0);
    if (json_object_get(lead, "square_sum")) /* the trainers have summed among themselves */
        square_sum = json_get_figure(lead, "square_sum");
    return verdict_decide_json(total, square_sum, json_get_figure(lead, "clip"));
}

json_t *answers_total(const json_t *of_hosts, json_t *total) {
    json_t *fields = json_copy(total);
    json_object_set(fields, "split", json_object_get(question_of(of_hosts, 0, 0), "split"));
    return fields;
}

/* A trainer without a value keeps its place, as nil. */
static json_t *gather_values(const json_t *of_hosts) {
    json_t *values = json_array();
    for (size_t host = 0; host < json_array_size(of_hosts); host++) {
        for (size_t rank = 0; question_of(of_hosts, host, rank); rank++) {
            json_t *value = json_object_get(question_of(of_hosts, host, rank), "value");
            json_array_append(values, value ? value : json_null());
        }
    }
    return values;
}

json_t *answers_shared(const json_t *of_hosts) {
    const json_t *lead = question_of(of_hosts, 0, 0);
    if (json_get_flag(lead, "gathers"))
        return json_build("{so}", "values", gather_values(of_hosts));
    const json_t *giver = question_of(of_hosts, 0, (size_t)json_get_integer(lead, "giver", 0));
    return json_build("{sO*}", "value", json_object_get(giver, "value"));
}
