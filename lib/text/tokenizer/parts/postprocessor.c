#include "text/tokenizer/parts/postprocessor.h"

#include "base/text.h"

/* A name may stand for many ids and be used many times, so this bounds what a small file can make a template take. */
enum { ITEM_LIMIT = 1 << 12 };

typedef struct {
    postprocessor *out;
    int32_t size;
} reading;

static size_t occurrences(const token_template *items, int32_t id) {
    size_t count = 0;
    EACH (item, items)
        count += item->id == id;
    return count;
}

size_t template_special_count(const token_template *items) {
    return items->count - occurrences(items, TEMPLATE_FIRST_TEXT) - occurrences(items, TEMPLATE_SECOND_TEXT);
}

static int32_t type_of(const json_t *item) {
    return (int32_t)MIN(MAX(json_get_integer(item, "type_id", 0), 0), INT32_MAX);
}

static bool add_special(const reading *self, const json_t *id, int32_t type, token_template *out, error *err) {
    if (!json_is_integer(id) || json_integer_value(id) < 0 || json_integer_value(id) >= self->size)
        return fail(err, ERR_INPUT, "the token %s the text has no id in the vocabulary",
                    occurrences(out, TEMPLATE_FIRST_TEXT) ? "after" : "before");
    PUSH(out, (template_item){(int32_t)json_integer_value(id), type});
    return out->count <= ITEM_LIMIT || fail(err, ERR_INPUT, "more than %d tokens are not supported", ITEM_LIMIT);
}

static bool add_named(const reading *self, const json_t *part, const json_t *item, token_template *out, error *err) {
    const char *name = json_get_text(item, "id");
    const json_t *ids =
        name ? json_object_get(json_object_get(json_object_get(part, "special_tokens"), name), "ids") : NULL;
    for (size_t i = 0; i < MAX(json_array_size(ids), 1); i++)
        if (!add_special(self, json_array_get(ids, i), type_of(item), out, err))
            return false;
    return true;
}

/* In a Sequence, a template goes around what the earlier ones made. */
static bool read_single(const reading *self, const json_t *part, token_template *out, error *err) {
    const json_t *item;
    size_t index;
    bool has_text = false;
    json_array_foreach (json_object_get(part, "single"), index, item) {
        const json_t *text = json_object_get(item, "Sequence");
        if (text && !has_text) {
            has_text = true;
            EACH (inner, &self->out->single)
                PUSH(out, (template_item){inner->id, type_of(text)});
        } else if (!add_named(self, part, json_object_get(item, "SpecialToken"), out, err)) {
            return false;
        }
    }
    return has_text || fail(err, ERR_INPUT, "single has no place for the text");
}

static bool read_pair(const reading *self, const json_t *part, token_template *out) {
    const json_t *item;
    size_t index;
    json_array_foreach (json_object_get(part, "pair"), index, item) {
        const json_t *text = json_object_get(item, "Sequence");
        const bool is_second = text_equal(json_get_text(text, "id"), "B");
        if (text)
            PUSH(out, (template_item){is_second ? TEMPLATE_SECOND_TEXT : TEMPLATE_FIRST_TEXT, type_of(text)});
        else if (!add_named(self, part, json_object_get(item, "SpecialToken"), out, &(error){0}))
            return false;
    }
    return occurrences(out, TEMPLATE_FIRST_TEXT) == 1 && occurrences(out, TEMPLATE_SECOND_TEXT) == 1;
}

/* A template for pairs that cannot be used matters only once a pair is encoded. */
static bool read_template(void *target, const json_t *part, error *err) {
    const reading *self = target;
    postprocessor made = {0};
    const bool ok = read_single(self, part, &made.single, err);
    if (self->out->pair.count != 2 || !read_pair(self, part, &made.pair))
        made.pair.count = 0;
    postprocessor_free(self->out);
    *self->out = made;
    return ok;
}

static bool read_cls_and_sep(const reading *self, const json_t *part, bool is_roberta, error *err) {
    const json_t *cls = json_array_get(json_object_get(part, "cls"), 1);
    const json_t *sep = json_array_get(json_object_get(part, "sep"), 1);
    token_template *single = &self->out->single, *pair = &self->out->pair;
    if (single->count > 1)
        return fail(err, ERR_INPUT, "it is not supported after another that adds tokens");
    single->count = pair->count = 0;
    if (!add_special(self, cls, 0, single, err))
        return false;
    PUSH(single, (template_item){TEMPLATE_FIRST_TEXT, 0});
    if (!add_special(self, sep, 0, single, err))
        return false;
    const template_item closing = {single->items[2].id, !is_roberta};
    EACH (item, single)
        PUSH(pair, *item);
    if (is_roberta)
        PUSH(pair, closing);
    PUSH(pair, (template_item){TEMPLATE_SECOND_TEXT, closing.type});
    PUSH(pair, closing);
    return true;
}

static bool read_bert(void *target, const json_t *part, error *err) {
    return read_cls_and_sep(target, part, false, err);
}

static bool read_roberta(void *target, const json_t *part, error *err) {
    return read_cls_and_sep(target, part, true, err);
}

bool postprocessor_read(postprocessor *self, const json_t *root, int32_t size, error *err) {
    static const part_reader readers[] = {
        {"ByteLevel", NULL},
        {"TemplateProcessing", read_template},
        {"BertProcessing", read_bert},
        {"RobertaProcessing", read_roberta},
        {0},
    };
    PUSH(&self->single, (template_item){TEMPLATE_FIRST_TEXT, 0});
    PUSH(&self->pair, (template_item){TEMPLATE_FIRST_TEXT, 0});
    PUSH(&self->pair, (template_item){TEMPLATE_SECOND_TEXT, 1});
    if (!part_read(root, "post_processor", "processors", readers, &(reading){self, size}, err))
        return false;
    return self->single.items[0].id < 0 || self->single.items[1].id < 0 ||
           fail(err, ERR_INPUT,
                "the post_processor TemplateProcessing: more than one token before the text is not supported");
}

void postprocessor_free(postprocessor *self) {
    free(self->single.items);
    free(self->pair.items);
}
