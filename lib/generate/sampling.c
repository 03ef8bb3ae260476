#include "sampling.h"

#include <math.h>

#include "base/random.h"
#include "base/text.h"
#include "generate/draw.h"
#include "models/config.h"

/* Each with the value at which it does nothing. Some count only when tokens are drawn, and some only when not. */
static const struct {
    const char *key;
    double idle;
    enum { ALWAYS, WHEN_DRAWN, WHEN_GREEDY } counts;
} unbuilt[] = {
    {"num_beams", 1, ALWAYS},
    {"num_return_sequences", 1, ALWAYS},
    {"guidance_scale", 1, ALWAYS},
    {"encoder_repetition_penalty", 1, ALWAYS},
    {"encoder_no_repeat_ngram_size", 0, ALWAYS},
    {"sequence_bias", NAN, ALWAYS},
    {"forced_bos_token_id", NAN, ALWAYS},
    {"forced_eos_token_id", NAN, ALWAYS},
    {"force_words_ids", NAN, ALWAYS},
    {"constraints", NAN, ALWAYS},
    {"exponential_decay_length_penalty", NAN, ALWAYS},
    {"stop_strings", NAN, ALWAYS},
    {"max_time", NAN, ALWAYS},
    {"token_healing", NAN, ALWAYS},
    {"dola_layers", NAN, ALWAYS},
    {"watermarking_config", NAN, ALWAYS},
    {"typical_p", 1, WHEN_DRAWN},
    {"epsilon_cutoff", 0, WHEN_DRAWN},
    {"eta_cutoff", 0, WHEN_DRAWN},
    {"top_h", NAN, WHEN_DRAWN},
    {"penalty_alpha", 0, WHEN_GREEDY},
};

static void refuse_unbuilt(config_reader *reader, const json_t *json, bool draws) {
    for (size_t i = 0; i < COUNT(unbuilt); i++) {
        const json_t *value = config_get(json, unbuilt[i].key);
        const bool is_idle = !value || json_is_false(value) || (json_is_array(value) && !json_array_size(value)) ||
                             json_get_figure(json, unbuilt[i].key) == unbuilt[i].idle;
        if (!is_idle && unbuilt[i].counts != (draws ? WHEN_GREEDY : WHEN_DRAWN))
            config_refuse(reader, unbuilt[i].key, "is not supported; --ignore-generation-config goes without it");
    }
}

static int64_t read_count(config_reader *reader, const json_t *json, const char *key, int64_t fallback) {
    return json_get_figure(json, key) <= 0 ? 0 : config_size(reader, json, key, fallback);
}

static double read_share(config_reader *reader, const json_t *json, const char *key, double fallback) {
    const double share = config_real(reader, json, key, fallback);
    if (share > 1)
        config_refuse(reader, key, "must be from 0 to 1");
    return share;
}

/* One id, or a list of them. */
static void read_ids(config_reader *reader, const json_t *value, const char *key, token_list *out) {
    size_t index;
    const json_t *each;
    json_array_foreach (value, index, each)
        read_ids(reader, each, key, out);
    if (json_is_integer(value) && json_integer_value(value) <= INT32_MAX && json_integer_value(value) >= INT32_MIN)
        PUSH(out, (int32_t)json_integer_value(value));
    else if (value && !json_is_null(value) && !json_is_array(value))
        config_refuse(reader, key, "must hold token ids");
}

static bool says_how_to_choose(const json_t *json) {
    static const char *const keys[] = {"do_sample",          "temperature",          "top_k",    "top_p", "min_p",
                                       "repetition_penalty", "no_repeat_ngram_size", "typical_p"};
    for (size_t i = 0; i < COUNT(keys); i++)
        if (config_get(json, keys[i]))
            return true;
    return false;
}

static void read_choice(config_reader *reader, const json_t *json, sampling *out) {
    const double usual_temperature = 0.8;
    const bool is_stated = says_how_to_choose(json), draws = config_flag(reader, json, "do_sample", !is_stated);
    out->stated_temperature = config_real(reader, json, "temperature", is_stated ? 1 : usual_temperature);
    out->temperature = draws ? out->stated_temperature : 0;
    out->top_k = read_count(reader, json, "top_k", 50);
    out->top_p = read_share(reader, json, "top_p", 1);
    out->min_p = read_share(reader, json, "min_p", 0);
    out->repetition_penalty = config_real(reader, json, "repetition_penalty", 1);
    if (out->repetition_penalty == 0)
        config_refuse(reader, "repetition_penalty", "must be above 0");
    out->no_repeat_ngram_size = read_count(reader, json, "no_repeat_ngram_size", 0);
    out->min_new_tokens = read_count(reader, json, "min_new_tokens", 0);
    out->min_length = out->min_new_tokens ? 0 : read_count(reader, json, "min_length", 0);
    out->max_new_tokens = read_count(reader, json, "max_new_tokens", 0);
    out->max_length = read_count(reader, json, "max_length", 0);
    read_ids(reader, config_get(json, "suppress_tokens"), "suppress_tokens", &out->suppressed);
    read_ids(reader, config_get(json, "begin_suppress_tokens"), "begin_suppress_tokens", &out->suppressed_first);
    token_list checked = {0};
    out->bad_words = json_incref(config_get(json, "bad_words_ids"));
    read_ids(reader, out->bad_words, "bad_words_ids", &checked);
    free(checked.items);
    refuse_unbuilt(reader, json, draws);
}

bool sampling_read(const char *path, bool stops_only, sampling *out, error *err) {
    json_t *json;
    if (!json_read_file(path, &json, err))
        return false;
    config_reader reader = {path, .err = err};
    *out = (sampling){0};
    json_t *ends = config_get(json, "eos_token_id");
    read_ids(&reader, ends ? ends : config_get(config_get(json, "text_config"), "eos_token_id"), "eos_token_id",
             &out->stop_ids);
    read_choice(&reader, stops_only ? NULL : json, out);
    json_decref(json);
    return !reader.failed;
}

bool sampling_stops_at(const sampling *self, int32_t id) {
    EACH (stop, &self->stop_ids)
        if (*stop == id)
            return true;
    return false;
}

/* A copy of the logits, which the rules change. */
typedef struct {
    float *logits;
    int32_t count;
} scores;

static void forbid(scores *all, int64_t id) {
    if (id >= 0 && id < all->count)
        all->logits[id] = -INFINITY;
}

static void forbid_each(scores *all, const token_list *ids) {
    EACH (id, ids)
        forbid(all, *id);
}

static void penalize_repeats(const sampling *self, const float *logits, const token_list *ids, scores *all) {
    const float penalty = (float)self->repetition_penalty;
    EACH (id, ids)
        if (*id < all->count)
            all->logits[*id] = logits[*id] < 0 ? logits[*id] * penalty : logits[*id] / penalty;
    const size_t size = (size_t)self->no_repeat_ngram_size;
    for (size_t start = 0; size && start + size <= ids->count; start++)
        if (memcmp(ids->items + start, ids->items + ids->count - (size - 1), (size - 1) * sizeof *ids->items) == 0)
            forbid(all, ids->items[start + size - 1]);
}

/* As in transformers, a stop id by itself is no bad word. */
static void forbid_bad_words(const sampling *self, const token_list *ids, scores *all) {
    size_t index;
    const json_t *word;
    json_array_foreach (self->bad_words, index, word) {
        const size_t size = json_array_size(word);
        const int64_t last = json_integer_value(json_array_get(word, size - 1));
        bool follows = size > 0 && size <= ids->count && !(size == 1 && sampling_stops_at(self, (int32_t)last));
        for (size_t i = 0; follows && i + 1 < size; i++)
            follows = json_integer_value(json_array_get(word, i)) == ids->items[ids->count - (size - 1) + i];
        if (follows)
            forbid(all, last);
    }
}

int32_t sampling_draw(const sampling *self, const float *logits, int32_t count, const token_list *ids,
                      size_t prompt_count, uint64_t key) {
    const int64_t drawn = (int64_t)(ids->count - prompt_count);
    const size_t bytes = (size_t)count * sizeof *logits;
    scores all = {memcpy(allocate(1, bytes), logits, bytes), count};
    penalize_repeats(self, logits, ids, &all);
    forbid_bad_words(self, ids, &all);
    forbid_each(&all, &self->suppressed);
    if (!drawn)
        forbid_each(&all, &self->suppressed_first);
    if (drawn < self->min_new_tokens || (int64_t)ids->count < self->min_length)
        forbid_each(&all, &self->stop_ids);
    const draw_rules rules = {self->temperature, self->top_k, self->top_p, self->min_p};
    const int32_t id = draw_token(rules, all.logits, count, random_bits(key, (uint64_t)drawn));
    free(all.logits);
    return id;
}
