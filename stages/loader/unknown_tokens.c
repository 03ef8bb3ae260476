/* Refuses a classifier's data that its tokenizer cannot spell. */
#include "text/tokenizer/unknown_tokens.h"
#include "loader.h"

enum { SAMPLES = 256, SAMPLE_TOKENS = 256 };

/* From stretches that are spread evenly over the corpus. */
static bool measure_share(const corpus *tokens, int32_t id, double *share, error *err) {
    int32_t ids[SAMPLE_TOKENS], labels[SAMPLE_TOKENS];
    int64_t seen = 0, found = 0;
    for (int64_t first = 0; first < tokens->tokens; first += MAX(tokens->tokens / SAMPLES, SAMPLE_TOKENS)) {
        const int64_t count = MIN(tokens->tokens - first, SAMPLE_TOKENS);
        if (!corpus_read(tokens, first, count, ids, labels, err))
            return false;
        seen += count;
        for (int64_t i = 0; i < count; i++)
            found += ids[i] == id;
    }
    *share = (double)found / (double)MAX(seen, 1);
    return true;
}

static bool check_parts(const loader *self, data_split key, int32_t id, error *err) {
    EACH (part, &self->parts[key]) {
        double share = 0;
        if (part->input.corpus.cache && !measure_share(&part->input.corpus, id, &share, err))
            return false;
        if (share > self->settings.max_unknown)
            return fail_key(
                err, split_keys[key],
                "%.0f%% of its tokens are unknown to the model's tokenizer, as `gradpipe tokenize` shows. Use "
                "a model that knows the language, such as FacebookAI/xlm-roberta-base, or set "
                "`loader.max_unknown=1`",
                100 * share);
    }
    return true;
}

bool loader_check_unknown_tokens(const loader *self, error *err) {
    const int32_t id = tokenizer_unknown_id(self->tokenizer);
    if (id < 0 || self->settings.objective != OBJECTIVE_CLASSIFY || stage_command_is(self->stage, "data"))
        return true;
    for (data_split key = 0; key < SPLIT_COUNT; key++)
        if (!check_parts(self, key, id, err))
            return false;
    return true;
}
