/* RoPE in llama.cpp's terms. It has keys for linear scaling and YaRN; any other scaling needs a divisor for each pair.
 */
#include "architecture.h"

static float *add_constant(gguf_model *self, const char *name, int64_t count) {
    float *values = NEW_ARRAY(float, count);
    PUSH(&self->constants, (gguf_constant){name, count, values});
    return values;
}

static void put_amplitude(gguf_model *self, double amplitude) {
    if (fabs(amplitude - 1) > 1e-7)
        gguf_put_real(self->header, ".rope.scaling.attn_factor", amplitude);
}

static void put_scaling(gguf_model *self, const char *type, double factor) {
    gguf_put_text(self->header, ".rope.scaling.type", type);
    gguf_put_real(self->header, ".rope.scaling.factor", factor);
}

/* With these keys the amplitude starts at 1, as Ministral 3's is. Ollama reads the last two, and llama.cpp the rest. */
static void put_unit_amplitude(gguf_model *self, const rope_settings *rope) {
    gguf_put_real(self->header, ".rope.scaling.yarn_beta_fast", rope->beta_fast);
    gguf_put_real(self->header, ".rope.scaling.yarn_beta_slow", rope->beta_slow);
    gguf_put_real(self->header, ".rope.scaling.yarn_log_multiplier", 1);
    gguf_put_real(self->header, ".rope.scaling.mscale", 1);
    gguf_put_real(self->header, ".rope.scaling.mscale_all_dim", 1);
}

static void describe_yarn(gguf_model *self, const rope_settings *rope) {
    const double usual = 1 + 0.1 * log(rope->factor);
    const bool starts_at_one = text_equal(self->target->name, "mistral3") && fabs(rope->amplitude - usual) > 1e-7;
    put_scaling(self, "yarn", rope->factor);
    if (starts_at_one)
        put_unit_amplitude(self, rope);
    put_amplitude(self, rope->amplitude / (starts_at_one ? 1 : usual));
    if (!rope->truncate)
        PUSH(self->notes, text_copy("llama.cpp rounds the bounds of YaRN's ramp and this model does not, so their "
                                    "logits differ a little, as with every gpt-oss"));
}

static void describe_long(gguf_model *self, const rope_settings *rope, int64_t pairs) {
    float *of_long = add_constant(self, "rope_factors_long.weight", pairs);
    float *of_short = add_constant(self, "rope_factors_short.weight", pairs);
    for (int64_t pair = 0; pair < pairs; pair++) {
        of_long[pair] = (float)json_number_value(json_array_get(rope->long_factors, (size_t)pair));
        of_short[pair] = (float)json_number_value(json_array_get(rope->short_factors, (size_t)pair));
    }
    put_amplitude(self, rope->amplitude);
    PUSH(self->notes, text_format("llama.cpp chooses longrope's factors by the size of its context, not of the text; "
                                  "for shorter texts, run it with a context of at most %.0f tokens",
                                  rope->original_positions));
}

static void describe_divisors(gguf_model *self, const rope_settings *rope, int64_t width) {
    const float unturned = 1e30F;
    float *divisors = add_constant(self, "rope_freqs.weight", width / 2);
    for (int64_t pair = 0; pair < width / 2; pair++)
        divisors[pair] = MIN(rope_slowing(rope, pair, width), unturned);
    put_amplitude(self, rope->amplitude);
}

bool gguf_describe_rope(gguf_model *self, const rope_settings *rope, int64_t head_width, error *err) {
    const int64_t width = rope_width(rope, head_width);
    const char *name = self->target->name;
    const bool is_usual_yarn = rope->kind == ROPE_YARN && rope->factor >= 1 && rope->beta_fast == 32 &&
                               rope->beta_slow == 1 && (rope->truncate || text_equal(name, "gpt-oss"));
    gguf_put_real(self->header, ".rope.freq_base", rope->theta);
    gguf_put_size(self->header, ".rope.dimension_count", width);
    if (rope->kind == ROPE_YARN || rope->kind == ROPE_LONG || rope->query_scale_beta != 0)
        gguf_put_size(self->header, ".rope.scaling.original_context_length", (int64_t)rope->original_positions);
    if (text_equal(name, "gemma4")) { /* it always has them, and they leave its sliding layers alone */
        describe_divisors(self, rope, width);
        return true;
    }
    if (rope->kind == ROPE_LINEAR)
        put_scaling(self, "linear", rope->factor);
    else if (is_usual_yarn)
        describe_yarn(self, rope);
    else if (rope->kind == ROPE_LONG && text_equal(name, "phi3"))
        describe_long(self, rope, width / 2);
    else if (rope->kind != ROPE_DEFAULT && rope->kind != ROPE_LONG && self->target->traits & TAKES_DIVISORS)
        describe_divisors(self, rope, width);
    else if (rope->kind != ROPE_DEFAULT)
        return gguf_model_refuse(self, err, "such a scaling of RoPE (rope_parameters)");
    return true;
}
