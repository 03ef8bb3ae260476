/* What is settled otherwise when the model takes images: the keys that apply, and the size. */
#include "image/timm_transform.h"
#include "stages/loader/loader.h"

/* A key at its default passes, since run.pipe states those too. */
static bool refuse_text_keys(const loader_settings *settings, error *err) {
    const struct {
        const char *key;
        bool is_set;
    } keys[] = {{"run.tokenizer", settings->tokenizer},
                {"run.add_tokens", settings->add_tokens.count},
                {"source", settings->source},
                {"seq_len", settings->seq_len != OPTION_UNSET},
                {"encoding", settings->encoding},
                {"separator", settings->separator},
                {"quoting", settings->quoting != QUOTING_AUTO},
                {"pack", settings->pack != PACK_AUTO},
                {"too_long", settings->too_long == TOO_LONG_SKIP || settings->too_long == TOO_LONG_STOP},
                {"text_field", settings->text_field.count},
                {"label_field", settings->label_field},
                {"pair_field", settings->pair_field.count},
                {"problem", head_problem_has_values(settings->problem)},
                {"prompt_field", settings->prompt_field.count},
                {"response_field", settings->response_field.count},
                {"reasoning_field", settings->reasoning_field.count},
                {"ignore_fields", settings->ignore_fields.count}};
    for (size_t i = 0; i < COUNT(keys); i++)
        if (keys[i].is_set)
            return fail_key(err, keys[i].key, "is for text, and the model takes images");
    return true;
}

static bool refuse_image_keys(const loader *self, error *err) {
    if (self->settings.objective == OBJECTIVE_IMAGE)
        return fail_key(err, "run.task", "is image, and the model takes text");
    if (self->settings.image_size != OPTION_UNSET || json_get_text(self->stage->values, "augment"))
        return fail_key(err, self->settings.image_size != OPTION_UNSET ? "image_size" : "augment",
                        "is for images, and the model takes text");
    return true;
}

bool loader_settle_images(loader *self, const json_t *model, error *err) {
    loader_settings *settings = &self->settings;
    if (!json_get_flag(model, "images"))
        return refuse_image_keys(self, err);
    if (settings->objective != OBJECTIVE_IMAGE)
        return fail_key(err, "run.task", "must be image, since the model takes images");
    if (!refuse_text_keys(settings, err))
        return false;
    const json_t *of_timm = json_object_get(model, "timm_transform");
    if (!(of_timm
              ? timm_transform_framing(of_timm, settings->image_size, &self->framing, err)
              : image_framing_read(json_object_get(model, "preprocessor"), settings->image_size, &self->framing, err)))
        return blame(err, "run.model");
    const int64_t only_size = json_get_integer(model, "image_size", 0);
    if (only_size && self->framing.size != only_size)
        return fail_key(err, "image_size",
                        "must be %" PRId64 ", since the model has learned a position for each patch of that size",
                        only_size);
    stage_resolve(self->stage, "image_size", "%" PRId64, self->framing.size);
    if (!json_get_text(self->stage->values, "augment")) {
        settings->augment = AUGMENT_NONE;
        stage_resolve(self->stage, "augment", "none");
    }
    /* To all that deals in rows, an image is one token. */
    settings->seq_len = self->max_positions = self->vocabulary = 1;
    self->pass_tokens = MAX(MIN(json_get_integer(model, "pass_images", 1), INT32_MAX), 1);
    if (!only_size)
        self->pass_tokens =
            self->pass_tokens * USUAL_IMAGE_SIZE * USUAL_IMAGE_SIZE / (self->framing.size * self->framing.size);
    return true;
}
