/* run.add_tokens: more special tokens for the tokenizer. The trainer gives the model their rows. */
#include <ctype.h>

#include "loader.h"
#include "text/tokenizer/tuned_tokens.h"

enum { LONGEST_TOKEN_LIST = 4000 }; /* what stage_resolve can pass on */

/* As in `<a> <b>`. A space alone says nothing, since a token such as `### End` has one. */
static bool is_several_marks(const char *token) {
    for (const char *end = token; (end = strpbrk(end, ">]")); end++) {
        const char *next = end + 1 + strspn(end + 1, " \t\n;");
        if (next > end + 1 && (*next == '<' || *next == '['))
            return true;
    }
    return false;
}

bool loader_can_list_token(const char *token) {
    return *token && !strpbrk(token, ",\n\r") && !isspace((unsigned char)*token) &&
           !isspace((unsigned char)token[strlen(token) - 1]) && !is_several_marks(token);
}

char *loader_list_tokens(const text_list *tokens, const char *last) {
    buffer list = {0};
    buffer_append(&list, "", 0);
    EACH (token, tokens)
        buffer_print(&list, "%s%s", list.count ? ", " : "", *token);
    if (last)
        buffer_print(&list, "%s%s", list.count ? ", " : "", last);
    return list.items;
}

static bool check_tokens(const loader *self, error *err) {
    const text_list *tokens = &self->settings.add_tokens;
    if (!self->tokenizer)
        return fail(err, ERR_INPUT, "needs a tokenizer to add them to; set run.tokenizer");
    EACH (token, tokens) {
        if (!**token || text_valid_utf8(*token, strlen(*token)) < strlen(*token))
            return fail(err, ERR_INPUT, "has a token that is empty, or is not valid UTF-8");
        if (is_several_marks(*token))
            return fail(err, ERR_INPUT, "has `%s`, which would be one token; put a comma between tokens", *token);
        for (char *const *earlier = tokens->items; earlier < token; earlier++)
            if (text_equal(*earlier, *token))
                return fail(err, ERR_INPUT, "has %s twice", *token);
    }
    return true;
}

static bool extend(loader *self, error *err) {
    const text_list *tokens = &self->settings.add_tokens;
    if (!tokens->count)
        return true;
    const int32_t size_before = self->tokenizer ? tokenizer_size(self->tokenizer) : 0;
    if (!check_tokens(self, err) || !tokenizer_extend(&self->tokenizer, tokens, err))
        return blame(err, "run.add_tokens");
    json_t *ids = json_array();
    EACH (token, tokens)
        json_array_append_new(ids, json_integer(tokenizer_token_id(self->tokenizer, *token)));
    const int32_t size = tokenizer_size(self->tokenizer);
    self->added_tokens = json_build("{so si si}", "ids", ids, "size_before", size_before, "size", size);
    self->vocabulary = MAX(self->vocabulary, size);
    return true;
}

/* If the key cannot hold them it stays unset, and the tokenizer is then refused. */
static void inherit(loader *self, const tuned_tokens *tuned) {
    text_list lacked = tuned_tokens_lacked(tuned, self->tokenizer);
    char *list = loader_list_tokens(&lacked, NULL);
    bool fits = lacked.count && strlen(list) <= LONGEST_TOKEN_LIST;
    EACH (token, &lacked)
        fits &= loader_can_list_token(*token);
    if (fits) {
        stage_resolve(self->stage, "run.add_tokens", "%s", list);
        self->settings.add_tokens = lacked;
    } else {
        text_list_free(&lacked);
    }
    free(list);
}

static bool follow_parent(loader *self, const char *checkpoint, error *err) {
    tuned_tokens tuned = tuned_tokens_read((tuned_source){checkpoint, .is_continued = true});
    const bool is_given = self->settings.add_tokens.count;
    if (!is_given)
        inherit(self, &tuned);
    bool ok = extend(self, err);
    if (ok && !tuned_tokens_check(&tuned, self->tokenizer, err)) {
        const error cause = *err;
        ok = is_given ? fail_key(err, "run.add_tokens", "%s; `run.add_tokens=` gives a branch those of its parent",
                                 cause.text)
                      : fail_key(err, "run.tokenizer", "%s; set `run.tokenizer=%s`", cause.text, checkpoint);
    }
    EACH (token, &self->settings.add_tokens)
        if (ok && tuned.own && tokenizer_token_id(tuned.own, *token) < 0)
            ok = fail_key(err, "run.add_tokens",
                          "has %s, which the checkpoint lacks, and a branch cannot add a token; name the checkpoint as "
                          "run.model, merged if it is an adapter, and unset run.from",
                          *token);
    tuned_tokens_free(&tuned);
    return ok;
}

static bool check_named_tokenizer(const loader *self, const json_t *model, error *err) {
    tuned_tokens tuned =
        tuned_tokens_read((tuned_source){json_get_text(model, "folder"), json_get_text(model, "adapter_folder"),
                                         .base_folder = json_get_text(model, "base_folder")});
    const bool ok = tuned_tokens_check(&tuned, self->tokenizer, err);
    tuned_tokens_free(&tuned);
    if (ok)
        return true;
    const error cause = *err;
    return fail_key(err, "run.tokenizer", "%s; `run.tokenizer=` takes the one that was saved with them", cause.text);
}

/* Once a run has saved, its identity holds it to its tokenizer. */
bool loader_add_tokens(loader *self, error *err) {
    const json_t *model = stage_fact(self->stage, "model");
    const char *parent = json_get_text(model, "parent_folder");
    if (!self->tokenizer || (!parent && !self->settings.tokenizer))
        return extend(self, err);
    if (!json_object_get(stage_fact(self->stage, "start"), "identity"))
        return parent ? follow_parent(self, parent, err) : extend(self, err) && check_named_tokenizer(self, model, err);
    const char *inherited = parent ? stage_trained_with(self->stage, "run.add_tokens") : NULL;
    if (inherited && !self->settings.add_tokens.count) {
        stage_resolve(self->stage, "run.add_tokens", "%s", inherited);
        self->settings.add_tokens = text_split(inherited, ',');
    }
    return extend(self, err);
}

bool loader_adds_token(const loader *self, int32_t id) {
    EACH (token, &self->settings.add_tokens)
        if (tokenizer_token_id(self->tokenizer, *token) == id)
            return true;
    return false;
}
