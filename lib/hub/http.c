#include "hub/http.h"

#define CURL_DISABLE_TYPECHECK
#include <ctype.h>
#include <curl/curl.h>
#include <dlfcn.h>

#include "base/secret.h"
#include "hub/owner.h"
#include "hub/settings.h"

enum { MOST_REDIRECTS = 10, LONGEST_RETRY_SECONDS = 3600, IDLE_LIMIT_BYTES = 1 << 20 };

/* clang-format off */
#define CURL_FUNCTIONS(F) \
    F(easy_init) F(easy_reset) F(easy_setopt) F(easy_perform) F(easy_getinfo) F(easy_strerror) F(slist_append) \
    F(slist_free_all) F(url) F(url_set) F(url_get) F(url_cleanup) F(free)
/* clang-format on */

static struct {
#define FIELD(name) __typeof__(curl_##name) *name;
    CURL_FUNCTIONS(FIELD)
    CURL *handle; /* one for the process, so that connections are used again */
} curl;

typedef struct {
    const hub_request *request;
    hub_reply *reply;
    error *err;
    const char *token;
    size_t idle_bytes; /* of headers, and of a body that nobody takes */
    bool refused;      /* `err` has been filled */
    char cause[CURL_ERROR_SIZE];
} exchange;

static bool load_curl(error *err) {
    if (curl.handle)
        return true;
    void *library = dlopen("libcurl.so.4", RTLD_NOW);
    if (!library)
        library = dlopen("libcurl-gnutls.so.4", RTLD_NOW);
    bool ok = library != NULL;
#define LOAD(name) ok = ok && (*(void **)&curl.name = dlsym(library, "curl_" #name)) != NULL;
    CURL_FUNCTIONS(LOAD)
    if (!ok)
        return fail(err, ERR_SYSTEM, "the hub needs libcurl (the package libcurl4): %s", dlerror());
    curl.handle = curl.easy_init();
    return curl.handle || fail(err, ERR_SYSTEM, "libcurl cannot start");
}

/* Where an address leads, as libcurl reads it. */
typedef struct {
    bool is_web, is_secure;
    file_path origin; /* SCHEME://HOST:PORT */
    file_path host;   /* for messages, which must show neither a password nor a signed query */
} destination;

static file_path url_part(CURLU *url, CURLUPart which, unsigned flags) {
    char *text = NULL;
    const file_path part = path_format("%s", curl.url_get(url, which, &text, flags) == CURLUE_OK ? text : "");
    curl.free(text);
    return part;
}

static destination destination_of(const char *address) {
    destination out = {0};
    CURLU *url = curl.url();
    if (url && curl.url_set(url, CURLUPART_URL, address, 0) == CURLUE_OK) {
        const file_path scheme = url_part(url, CURLUPART_SCHEME, 0), host = url_part(url, CURLUPART_HOST, 0),
                        port = url_part(url, CURLUPART_PORT, 0);
        out.is_secure = text_equal(scheme.text, "https");
        out.is_web = out.is_secure || text_equal(scheme.text, "http");
        out.origin =
            path_format("%s://%s:%s", scheme.text, host.text, url_part(url, CURLUPART_PORT, CURLU_DEFAULT_PORT).text);
        out.host = path_format("%s%s%s", host.text, *port.text ? ":" : "", port.text);
    }
    curl.url_cleanup(url);
    return out;
}

static file_path host_of(const char *url) {
    return destination_of(url).host;
}

static void take_next_page(const char *links, hub_reply *reply) {
    const char *relation = strstr(links, "rel=\"next\"");
    const char *start = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;
    if (start)
        reply->next_page = path_format("%.*s", (int)strcspn(start + 1, ">"), start + 1);
}

/* As in "resolvers";r=0;t=55: no request is left, and more are allowed in 55 seconds. */
static void take_rate_limit(const char *limit, hub_reply *reply) {
    const char *left = strstr(limit, "r="), *wait = left ? strstr(left, "t=") : NULL;
    if (wait && strtol(left + strlen("r="), NULL, 10) == 0)
        reply->limit_seconds = MIN(strtol(wait + strlen("t="), NULL, 10), LONGEST_RETRY_SECONDS) + 1;
}

static bool pass_over(exchange *self, size_t size) {
    self->idle_bytes += size;
    self->refused = self->idle_bytes > IDLE_LIMIT_BYTES;
    return !self->refused || fail(self->err, ERR_SYSTEM, "the hub's headers, or its error page, run on for over %s",
                                  figure_bytes(IDLE_LIMIT_BYTES).text);
}

/* curl_easy_header would need libcurl 7.83, which Ubuntu 22.04 does not have. */
static size_t on_header(char *line, size_t one, size_t size, void *context) {
    exchange *self = context;
    hub_reply *reply = self->reply;
    if (!pass_over(self, size))
        return 0;
    const char *colon = memchr(line, ':', size);
    if (!colon)
        return one * size;
    char *name = text_trimmed(line, (size_t)(colon - line));
    char *value = text_trimmed(colon + 1, (size_t)(line + size - colon - 1));
    if (strcasecmp(name, "Link") != 0) /* a proxy may quote the request in its complaint */
        secret_hide_known(value, self->token);
    if (strcasecmp(name, "X-Error-Code") == 0)
        snprintf(reply->code, sizeof reply->code, "%s", value);
    else if (strcasecmp(name, "X-Error-Message") == 0)
        snprintf(reply->message, sizeof reply->message, "%s", value);
    else if (strcasecmp(name, "RateLimit") == 0)
        take_rate_limit(value, reply);
    else if (strcasecmp(name, "Link") == 0)
        take_next_page(value, reply);
    free(name);
    free(value);
    return one * size;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context) {
    exchange *self = context;
    curl.easy_getinfo(curl.handle, CURLINFO_RESPONSE_CODE, &self->reply->status);
    if (self->reply->status / 100 == 2 && self->request->take)
        self->refused = !self->request->take(self->request->context, self->reply, bytes, size, self->err);
    else
        pass_over(self, size);
    return self->refused ? 0 : one * size;
}

static int on_wait(void *context, curl_off_t total, curl_off_t done, curl_off_t to_send, curl_off_t sent) {
    (void)context, (void)total, (void)done, (void)to_send, (void)sent;
    hub_owner_tick();
    return 0;
}

static void prepare(exchange *self, const char *url, const struct curl_slist *headers) {
    CURL *handle = curl.handle;
    long patience = hub_timeout_seconds(self->request->for_file);
    curl.easy_reset(handle);
    curl.easy_setopt(handle, CURLOPT_URL, url);
    curl.easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
    curl.easy_setopt(handle, CURLOPT_USERAGENT, "gradpipe");
    curl.easy_setopt(handle, CURLOPT_NOBODY, (long)!self->request->take);
    curl.easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl.easy_setopt(handle, CURLOPT_BUFFERSIZE, 1L << 19);
    curl.easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, patience);
    curl.easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl.easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, patience);
    curl.easy_setopt(handle, CURLOPT_ERRORBUFFER, self->cause);
    curl.easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
    curl.easy_setopt(handle, CURLOPT_HEADERDATA, self);
    curl.easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl.easy_setopt(handle, CURLOPT_WRITEDATA, self);
    curl.easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, on_wait);
    curl.easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    if (hub_certificates())
        curl.easy_setopt(handle, CURLOPT_CAINFO, hub_certificates());
}

static struct curl_slist *add_header(struct curl_slist *headers, char *line) {
    headers = curl.slist_append(headers, line);
    if (!headers)
        die("out of memory while making a request");
    free(line);
    return headers;
}

static bool is_transient(CURLcode code) {
    return code != CURLE_PEER_FAILED_VERIFICATION && code != CURLE_SSL_CACERT_BADFILE && code != CURLE_URL_MALFORMAT;
}

/* True if a whole reply came, of any status. */
static bool ask(const hub_request *request, const char *url, const char *token, hub_reply *reply, error *err) {
    *reply = (hub_reply){.had_token = token != NULL};
    exchange self = {request, reply, .err = err, .token = token};
    struct curl_slist *headers = token ? add_header(NULL, text_format("Authorization: Bearer %s", token)) : NULL;
    if (request->offset) /* not CURLOPT_RESUME_FROM, which fails where a server sends the whole file */
        headers = add_header(headers, text_format("Range: bytes=%" PRId64 "-", request->offset));
    prepare(&self, url, headers);
    CURLcode code = curl.easy_perform(curl.handle);
    curl.easy_getinfo(curl.handle, CURLINFO_RESPONSE_CODE, &reply->status);
    curl_off_t retry_seconds = 0;
    curl.easy_getinfo(curl.handle, CURLINFO_RETRY_AFTER, &retry_seconds);
    reply->retry_seconds = retry_seconds;
    curl.easy_setopt(curl.handle, CURLOPT_ERRORBUFFER, NULL);
    curl.slist_free_all(headers);
    if (code == CURLE_OK || self.refused)
        return !self.refused;
    reply->transient = is_transient(code);
    return fail(err, ERR_SYSTEM, "%s %s: %s", reply->status ? "lost the connection to" : "cannot reach",
                host_of(url).text, *self.cause ? self.cause : curl.easy_strerror(code));
}

static bool judge_status(const char *url, hub_reply *reply, error *err) {
    long status = reply->status;
    reply->transient = status >= 500 || status == 408 || status == 429;
    return status / 100 == 2 || fail(err, reply->transient ? ERR_SYSTEM : ERR_INPUT, "%s answered HTTP %ld%s%s",
                                     host_of(url).text, status, *reply->message ? ": " : "", reply->message);
}

/* Redirects are followed here, since older releases of libcurl pass a token on to another port or scheme. */
static bool follow(const hub_request *request, const char *url, const char *token, int redirects, hub_reply *reply,
                   error *err) {
    const destination endpoint = destination_of(hub_endpoint().text), target = destination_of(url);
    if (!target.is_web || (endpoint.is_secure && !target.is_secure))
        return fail(err, ERR_SYSTEM, "%s points to an address that is not %s", endpoint.host.text,
                    endpoint.is_secure ? "https" : "http or https");
    if (!ask(request, url, strcasecmp(target.origin.text, endpoint.origin.text) == 0 ? token : NULL, reply, err))
        return false;
    const char *location = NULL;
    curl.easy_getinfo(curl.handle, CURLINFO_REDIRECT_URL, &location);
    if (!location)
        return judge_status(url, reply, err);
    if (redirects == MOST_REDIRECTS)
        return fail(err, ERR_SYSTEM, "%s redirects more than %d times", host_of(url).text, MOST_REDIRECTS);
    char *next = text_copy(location);
    bool ok = follow(request, next, token, redirects + 1, reply, err);
    free(next);
    return ok;
}

bool hub_http_get(const hub_request *request, hub_reply *reply, error *err) {
    *reply = (hub_reply){0};
    if (!load_curl(err))
        return false;
    if (!destination_of(hub_endpoint().text).is_web)
        return fail(err, ERR_INPUT, "HF_ENDPOINT must be an address that starts with https:// or http://");
    char *token = NULL;
    bool ok = hub_token(&token, err) && follow(request, request->url, token, 0, reply, err);
    free(token);
    return ok;
}

void hub_http_back_off(const hub_reply *reply, int failures) {
    const long asked =
        MIN(reply->status == 429 && reply->limit_seconds > 0 ? reply->limit_seconds : reply->retry_seconds,
            LONGEST_RETRY_SECONDS);
    if (asked > 0)
        hub_owner_warn("the hub %s; waiting %ld s%s", reply->status == 429 ? "limits the rate of requests" : "is busy",
                       asked, reply->status == 429 && !reply->had_token ? ". With HF_TOKEN set it allows more" : "");
    hub_owner_pause(MAX((double)asked, 0.125 * (1 << failures)));
}

file_path hub_http_escape(const char *text, bool keep_slashes) {
    buffer escaped = {0};
    buffer_append(&escaped, "", 0);
    for (const char *at = text; *at; at++) {
        if (isalnum((unsigned char)*at) || strchr("-._~", *at) || (keep_slashes && *at == '/'))
            buffer_append(&escaped, at, 1);
        else
            buffer_print(&escaped, "%%%02X", (unsigned char)*at);
    }
    file_path out = path_format("%s", escaped.items);
    free(escaped.items);
    return out;
}
