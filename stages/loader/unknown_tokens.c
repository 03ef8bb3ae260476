/* An encoder's vocabulary has only some scripts, and makes one unknown token of each word in another. A classifier
 * would train on such text without a fault, and learn nothing. */
#include "loader.h"

enum { SAMPLES = 256, SAMPLE_TOKENS = 256, MOST_UNKNOWN_PERCENT = 20 };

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

bool loader_check_unknown_tokens(const loader *self, error *err) {
    const tokenizer *words = self->tokenizer;
    const int32_t id = words ? tokenizer_named_id(words, "unk_token") : -1;
    if (id < 0 || id == tokenizer_end_id(words) || self->settings.objective != OBJECTIVE_CLASSIFY ||
        stage_command_is(self->stage, "data"))
        return true;
    EACH (part, &self->parts[SPLIT_TRAIN]) {
        double share = 0;
        if (part->input.corpus.cache && !measure_share(&part->input.corpus, id, &share, err))
            return false;
        if (100 * share > MOST_UNKNOWN_PERCENT)
            return fail_key(err, "data",
                            "%.0f%% of its tokens are unknown to the model's tokenizer, as `gradpipe data` shows. Set "
                            "run.model to one that knows the language, such as FacebookAI/xlm-roberta-base",
                            100 * share);
    }
    return true;
}
