#include "remote/card.h"

#include <math.h>

const char *server_state_name(server_state state) {
    static const char *const names[] = {"choosing", "loading", "serving"};
    return names[state];
}

json_t *card_describe(const server_card *card) {
    return json_build("{sI sI ss sI sI sI sI ss sf ss sI sI sf}", "id", card->id, "cores", card->cores, "state",
                      server_state_name(card->state), "first", card->layers.first, "end", card->layers.end,
                      "max_tokens", card->most_tokens, "max_prompt_rows", card->most_prompt_rows, "precision",
                      precision_name(card->precision), "speed", card->speed, "weights", card->weights.text, "window",
                      card->window, "held", card->held, "backlog_seconds", card->backlog_seconds);
}

bool card_read(const json_t *message, server_card *out, error *err) {
    const char *state, *precision, *weights;
    if (!json_take(message, err, "its card", "{sI sI ss sI sI sI sI ss sF ss sI sI sF}", "id", &out->id, "cores",
                   &out->cores, "state", &state, "first", &out->layers.first, "end", &out->layers.end, "max_tokens",
                   &out->most_tokens, "max_prompt_rows", &out->most_prompt_rows, "precision", &precision, "speed",
                   &out->speed, "weights", &weights, "window", &out->window, "held", &out->held, "backlog_seconds",
                   &out->backlog_seconds))
        return false;
    snprintf(out->weights.text, sizeof out->weights.text, "%s", weights);
    for (out->state = SERVER_CHOOSING; !text_equal(state, server_state_name(out->state)); out->state++)
        if (out->state == SERVER_SERVING)
            return fail(err, ERR_INPUT, "its card has the unknown state `%.32s`", state);
    const layer_range layers = out->layers;
    precision_kind kind;
    const bool is_known = precision_from_name(precision, &kind);
    out->precision = precision_of(is_known ? kind : PRECISION_FP32);
    const bool is_sound = is_known && layers.first >= 0 && layers.end <= MOST_LAYERS && layers.first <= layers.end &&
                          (layers.first == layers.end) == (out->state == SERVER_CHOOSING) &&
                          (out->speed >= 1e-9 || (out->speed == 0 && out->state != SERVER_SERVING)) &&
                          out->speed <= 1e18 && out->id > 0 && out->held >= 0 && out->window >= 1 &&
                          out->backlog_seconds >= 0 && out->backlog_seconds <= 1e18;
    return is_sound || fail(err, ERR_INPUT, "its card has impossible layers, figures or precision");
}

bool card_check_size(const server_card *card, const call_shape *call, error *err) {
    if (call->tokens > card->most_tokens)
        return fail(err, ERR_INPUT, "takes %" PRId64 " tokens a call (server.max_tokens), not %" PRId64,
                    card->most_tokens, call->tokens);
    return call->prompt_rows <= card->most_prompt_rows ||
           fail(err, ERR_INPUT, "takes deep prompts of %" PRId64 " rows (server.max_prompt_len), not %" PRId64,
                card->most_prompt_rows, call->prompt_rows);
}
