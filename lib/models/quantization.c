#include "models/quantization.h"

#include "formats/quantized/four_bit.h"

bool quantization_read_config(config_reader *reader, json_t *json) {
    const json_t *stated = config_get(json, "quantization_config");
    const char *method = json_get_text(stated, "quant_method");
    const bool is_four_bit = json_get_flag(stated, "load_in_4bit"),
               is_eight_bit = json_get_flag(stated, "load_in_8bit");
    const bool is_bnb = is_four_bit && (!method || text_equal(method, "bitsandbytes"));
    if (stated && !is_bnb && !text_equal(method, "mxfp4"))
        config_refuse(reader, "quantization_config",
                      "says %.40s, which is not supported; bitsandbytes' 4 bits and MXFP4 are. Name the 16-bit model "
                      "that this one was made from, and set trainer.quantize = nf4 to hold it in 4 bits",
                      is_eight_bit ? "bitsandbytes' 8 bits"
                      : method     ? method
                                   : "no quant_method");
    json_object_del(json, "quantization_config");
    return is_bnb;
}

/* The linear layer or the experts that multiply by a weight. */
typedef struct {
    bool *transposed; /* NULL if none does */
    bool takes_nf4;   /* bitsandbytes passes over a bare parameter, such as most routers */
} weight_user;

static weight_user user_of(const model *self, const parameter *weight) {
    EACH (module, &self->modules)
        if (module->layer->weight == weight)
            return (weight_user){&module->layer->transposed, !module->is_parameter};
    EACH (layer, &self->experts) {
        grouped_linear *both[] = {&layer->mlps->gate_up, &layer->mlps->down};
        for (size_t i = 0; i < COUNT(both); i++)
            if (both[i]->weight == weight)
                return (weight_user){&both[i]->transposed, true};
    }
    return (weight_user){0};
}

static const char *filed_type(const frozen_home *frozen, const tensor_view *view) {
    return view->base_name ? json_get_text(frozen->quantized_views, view->base_name) : NULL;
}

void quantization_mark(model *self, const frozen_home *frozen) {
    if (!frozen->to_nf4 && !frozen->quantized_views)
        return;
    EACH (view, &self->parameters.views) {
        const weight_user user = user_of(self, view->owner);
        if (view->owner->role == ROLE_MATRIX && view->base_name && !view->of_classifier && !view_is_state(view) &&
            user.transposed)
            view->quantized = filed_type(frozen, view) || (frozen->to_nf4 && user.takes_nf4);
    }
}

static bool holds(dtype type, const tensor_view *view) {
    const int64_t columns = view->owner->columns, size = view_whole_elements(view) / MAX(view->slabs, 1);
    return columns % FOUR_BIT_RUN == 0 &&
           dtype_is_whole_blocks(type, size | view->first_row * columns | piece_alignment(&view->piece));
}

/* The smallest type that holds this rank's piece of the view exactly. */
static dtype type_for(const frozen_home *frozen, const tensor_view *view) {
    dtype type = view->quantized ? DTYPE_NF4 : DTYPE_F32;
    if (view->quantized && filed_type(frozen, view))
        CHECK(dtype_from_name(filed_type(frozen, view), &type));
    if (type == DTYPE_NF4 && !holds(type, view))
        type = DTYPE_NF4_PLAIN;
    return holds(type, view) ? type : DTYPE_F32;
}

static bool is_nf4(dtype type) {
    return type == DTYPE_NF4 || type == DTYPE_NF4_PLAIN;
}

void quantization_apply(model *self, const frozen_home *frozen) {
    quantization_mark(self, frozen);
    EACH (view, &self->parameters.views) {
        if (view->quantized && view->inputs_first) {
            bool *transposed = user_of(self, view->owner).transposed;
            CHECK(transposed);
            parameters_turn(&self->parameters, view);
            *transposed = false;
        }
        view->owner->is_quantized |= view->quantized;
    }
    EACH (view, &self->parameters.views) {
        parameter *owner = view->owner;
        if (!owner->is_quantized)
            continue;
        const dtype own = type_for(frozen, view);
        owner->type = view->first_row == 0 || own == owner->type ? own
                      : is_nf4(own) && is_nf4(owner->type)       ? DTYPE_NF4_PLAIN
                                                                 : DTYPE_F32;
    }
}
