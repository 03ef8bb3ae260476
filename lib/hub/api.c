#include "hub/api.h"

#include "hub/owner.h"
#include "hub/settings.h"

enum {
    ATTEMPTS = 3,
    LIMITED_ATTEMPTS = 6,
    MOST_PAGES = 2000,
    ANSWER_LIMIT_BYTES = 64 << 20,
    LISTING_LIMIT_BYTES = 1 << 30
};
static const int64_t LARGEST_FILE_BYTES = INT64_C(1) << 42; /* so that a listing's sizes can be added up */

/* Puts the refusals that a user can mend into words. Any other keeps the message that it has. */
static bool explain(const hub_snapshot *snapshot, const hub_reply *reply, error *err) {
    const hub_name *name = &snapshot->name;
    file_path repository = hub_name_text(name);
    const char *remedy = reply->had_token ? "your token does not open it" : "set HF_TOKEN, or run `hf auth login`";
    bool unnamed = !*reply->code && (reply->status == 401 || reply->status == 404) && !*snapshot->commit;
    if (text_equal(reply->code, "GatedRepo"))
        return fail(err, ERR_INPUT, "%s is gated: ask for access on its page at the hub; %s", repository.text, remedy);
    if (text_equal(reply->code, "RevisionNotFound"))
        return fail(err, ERR_INPUT, "%s has no revision %s", repository.text,
                    *snapshot->commit ? snapshot->commit : name->revision);
    if (reply->status == 401 && reply->had_token && !*reply->code)
        return wrap(err, "the hub does not accept your token (HF_TOKEN, or that of `hf auth login`)");
    if (text_equal(reply->code, "RepoNotFound") || unnamed)
        return fail(err, ERR_INPUT, "the hub has no repository %s; if it is private, %s", repository.text, remedy);
    return false;
}

static bool take_answer(void *context, const hub_reply *reply, const char *bytes, size_t size, error *err) {
    (void)reply;
    buffer *body = context;
    buffer_append(body, bytes, size);
    return body->count <= ANSWER_LIMIT_BYTES ||
           fail(err, ERR_SYSTEM, "the hub's answer runs on for over %s", figure_bytes(ANSWER_LIMIT_BYTES).text);
}

/* `*answer` is NULL if what came is not JSON. Its size is added to `total_bytes`. */
static bool get_json(const hub_snapshot *snapshot, const char *url, bool insists, json_t **answer, size_t *total_bytes,
                     hub_reply *reply, error *err) {
    hub_owner_progress(path_format("asking the hub about %s", snapshot->name.id).text, 0, 0);
    buffer body = {0};
    const hub_request request = {url, .take = take_answer, .context = &body};
    bool ok;
    for (int failures = 1; !(ok = hub_http_get(&request, reply, err)); failures++) {
        if (!reply->transient || !insists || failures >= (reply->status == 429 ? LIMITED_ATTEMPTS : ATTEMPTS))
            break;
        body.count = 0;
        hub_http_back_off(reply, failures);
    }
    *answer = ok && body.count ? json_loadb(body.items, body.count, 0, NULL) : NULL;
    *total_bytes += body.count;
    free(body.items);
    return ok || explain(snapshot, reply, err);
}

static file_path api_url(const hub_name *name, const char *question, const char *revision, const char *query) {
    return path_format("%s/api/%s/%s/%s/%s%s", hub_endpoint().text, name->is_data ? "datasets" : "models", name->id,
                       question, hub_http_escape(revision, false).text, query);
}

static bool not_a_hub(const char *wanted, error *err) {
    return fail(err, ERR_SYSTEM, "the hub's answer is not %s; is HF_ENDPOINT wrong, or a login page in the way?",
                wanted);
}

bool hub_api_resolve(hub_snapshot *snapshot, bool insists, error *err) {
    json_t *answer;
    hub_reply reply;
    file_path url = api_url(&snapshot->name, "revision", snapshot->name.revision, "");
    if (!get_json(snapshot, url.text, insists, &answer, &(size_t){0}, &reply, err))
        return false;
    const char *commit = json_get_text(answer, "sha");
    bool ok = hub_is_hash(commit, HUB_COMMIT_DIGITS) || not_a_hub("a commit", err);
    if (ok)
        snprintf(snapshot->commit, sizeof snapshot->commit, "%s", commit);
    json_decref(answer);
    return ok;
}

static void add_page(const json_t *page, json_t *listing) {
    size_t index;
    const json_t *item;
    json_array_foreach (page, index, item)
        if (text_equal(json_get_text(item, "type"), "file") && json_get_text(item, "path"))
            json_object_set_new(listing, json_get_text(item, "path"),
                                json_build("{sI ss* ss*}", "size", json_get_integer(item, "size", -1), "blob_id",
                                           json_get_text(item, "oid"), "lfs_sha256",
                                           json_get_text(json_object_get(item, "lfs"), "oid")));
}

static bool add_pages(const hub_snapshot *snapshot, bool insists, json_t *listing, error *err) {
    file_path url = api_url(&snapshot->name, "tree", snapshot->commit, "?recursive=true&expand=false");
    size_t bytes = 0;
    for (int pages = 0; *url.text; pages++) {
        json_t *page;
        hub_reply reply;
        if (pages == MOST_PAGES || bytes > LISTING_LIMIT_BYTES)
            return fail(err, ERR_SYSTEM, "the list of its files runs on for over %d pages or %s", MOST_PAGES,
                        figure_bytes(LISTING_LIMIT_BYTES).text);
        if (!get_json(snapshot, url.text, insists, &page, &bytes, &reply, err))
            return false;
        bool is_list = json_is_array(page);
        add_page(page, listing);
        json_decref(page);
        if (!is_list)
            return not_a_hub("a list of files", err);
        url = reply.next_page;
    }
    return true;
}

bool hub_api_list(const hub_snapshot *snapshot, bool insists, json_t **listing, error *err) {
    *listing = json_object();
    if (add_pages(snapshot, insists, *listing, err))
        return true;
    json_decref(*listing);
    *listing = NULL;
    return false;
}

const char *hub_entry_hash(const json_t *entry) {
    const char *large = json_get_text(entry, "lfs_sha256"), *hash = large ? large : json_get_text(entry, "blob_id");
    int64_t bytes = json_get_integer(entry, "size", -1);
    return hub_is_hash(hash, large ? 64 : 40) && bytes >= 0 && bytes <= LARGEST_FILE_BYTES ? hash : NULL;
}

bool hub_api_get_file(const hub_snapshot *snapshot, const char *path, hub_request request, hub_reply *reply,
                      error *err) {
    file_path url = path_format("%s/%s/resolve/%s/%s", hub_endpoint().text, hub_name_text(&snapshot->name).text,
                                snapshot->commit, hub_http_escape(path, true).text);
    request.url = url.text;
    request.for_file = true;
    return hub_http_get(&request, reply, err) || explain(snapshot, reply, err);
}
