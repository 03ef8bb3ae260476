/* One text or a pair as a classifier reads it: cut to a length, and set in the post-processor's template. */
#include "text/tokenizer/pipeline.h"

/* The shorter text stays whole if it takes at most half of the room. Otherwise each gets half, and an odd token goes to
 * the longer one, or to the second of two equals. */
void token_share_longest_first(size_t room, size_t kept[2]) {
    if (kept[0] + kept[1] <= room)
        return;
    const size_t shorter = kept[0] > kept[1];
    kept[shorter] = MIN(kept[shorter], room / 2);
    kept[!shorter] = room - kept[shorter];
}

static void append(const int32_t *ids, size_t count, int32_t type, token_row *out) {
    for (size_t i = 0; i < count; i++) {
        PUSH(&out->ids, ids[i]);
        PUSH(&out->types, type);
    }
}

static void fill_template(const tokenizer *self, const token_template *items, const token_list texts[2],
                          const token_limit *limit, token_row *out) {
    size_t kept[2] = {texts[0].count, texts[1].count};
    if (limit->most)
        token_share_longest_first(limit->most - template_special_count(items), kept);
    out->dropped = texts[0].count + texts[1].count - kept[0] - kept[1];
    memcpy(out->lengths, kept, sizeof kept);
    EACH (item, items) {
        const int32_t type = self->gives_types ? item->type : 0;
        const size_t which = item->id == TEMPLATE_SECOND_TEXT;
        if (item->id < 0)
            out->starts[which] = out->ids.count;
        if (item->id >= 0)
            append(&item->id, 1, type, out);
        else if (kept[which])
            append(texts[which].items + (limit->keeps_end ? texts[which].count - kept[which] : 0), kept[which], type,
                   out);
    }
}

bool token_encode_row(token_encoder *encoder, text_slice first, text_slice second, token_limit limit, token_row *out,
                      error *err) {
    const tokenizer *self = token_encoder_tokenizer(encoder);
    const token_template *items = second.text ? &self->postprocessor.pair : &self->postprocessor.single;
    out->ids.count = out->types.count = out->dropped = 0;
    if (!items->count)
        return fail(err, ERR_INPUT, "the post_processor of %s has no usable template for a pair of texts", self->path);
    if (limit.most && limit.most < template_special_count(items))
        return fail(err, ERR_INPUT, "a row of %zu tokens has no room for the %zu special tokens of %s", limit.most,
                    template_special_count(items), second.text ? "a pair of texts" : "a text");
    token_list texts[2] = {0};
    const bool ok = token_encode(encoder, first.text, first.size, false, &texts[0]) &&
                    (!second.text || token_encode(encoder, second.text, second.size, false, &texts[1]));
    if (ok)
        fill_template(self, items, texts, &limit, out);
    free(texts[0].items);
    free(texts[1].items);
    return ok || token_encoder_refuse(encoder, err);
}

void token_row_free(token_row *row) {
    free(row->ids.items);
    free(row->types.items);
}
