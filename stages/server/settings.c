#include "settings.h"

#include "compute/choice.h"
#include "models/quantization.h"
#include "remote/directory.h"
#include "wire/link_endpoint.h"

/* A server keeps nothing, so any key may change between its starts. */
#define AT(field) OPTION_AT(server_settings, field), .resume = RESUME_FREE
const option server_options[] = {
    {"run.model", AT(model), .help = "The model whose layers it serves."},
    {"run.seed", AT(seed), .fallback = "0", .help = "Decides the weights of a model that is only a config.json."},
    {"run.device", AT(device), .fallback = "auto", .choices = DEVICE_CHOICES, .help = "Where to compute."},
    {"run.key", AT(key), .help = "A file from `gradpipe keygen`; only its holders may call."},
    {"listen", AT(listen), .uses = "run.key",
     .help = "Where it takes calls, as tcp://HOST:PORT; the HOST 0.0.0.0 is all addresses."},
    {"announce", AT(announce), .help = "What others dial to reach it, if that is not `listen`."},
    {"peers", AT(peers), .help = "Endpoints of other servers. One that is up leads to the rest."},
    {"blocks", AT(blocks),
     .help = "A:B for layers A to B-1; or a count, to take that many where the served throughput is least."},
    {"threads", AT(threads), .fallback = "auto", .min = 1, .max = 1024, .word = "auto",
     .help = "CPU threads; auto shares out the cores among the servers that run on them."},
    {"precision", AT(precision), .fallback = "auto", .choices = PRECISION_CHOICES,
     .help = "The type of activations and matmuls; auto is bf16 on a GPU, fp16 on one without bf16, and fp32 on a CPU. "
             "fp16 serves only clients in fp16."},
    {"quantize", AT(quantize), .fallback = "auto", .choices = QUANTIZE_CHOICES,
     .help =
         "nf4 holds the layers in 4 bits, and serves only trainers that ask for that; auto is as the files have them."},
    {"max_tokens", AT(max_tokens), .fallback = "4096", .min = 1, .max = 1 << 20,
     .help = "The most tokens in one call, prompts included. Its buffers are sized for this."},
    {"max_prompt_len", AT(max_prompt_len), .fallback = "256", .min = 1, .max = 1 << 16,
     .help = "The most rows of a deep prompt."},
    {"recompute", AT(recompute), .fallback = "false",
     .help = "In a backward call, hold one layer's activations at a time, for one more forward pass."},
    {"queue", AT(queue), .fallback = "16", .min = 1, .max = 128,
     .help = "The most calls that it holds, of all clients together."},
    {"speed", AT(speed), .fallback = "auto", .min = 1, .word = "auto",
     .help = "The tokens a second through one layer that it claims, by which clients route and servers place "
             "themselves; auto measures its device. Set it lower on a slow line."},
    {0},
};

static bool read_layer(const char **text, int64_t *out) {
    const size_t digits = strspn(*text, "0123456789");
    *out = digits >= 1 && digits <= 9 ? strtoll(*text, NULL, 10) : -1;
    *text += digits;
    return *out >= 0;
}

static bool read_blocks(server_settings *settings, error *err) {
    const char *text = settings->blocks;
    layer_range *layers = &settings->span;
    if (!text)
        return fail_key(err, "blocks", "is needed: A:B for layers A to B-1, or a count of layers");
    settings->chooses = !strchr(text, ':');
    const bool ok = (settings->chooses || (read_layer(&text, &layers->first) && *text++ == ':')) &&
                    read_layer(&text, &layers->end) && !*text && layers->end > layers->first;
    return ok || fail_key(err, "blocks", "must be A:B with A below B, or a count above 0, not %s", settings->blocks);
}

static bool check_endpoints(server_settings *settings, error *err) {
    link_endpoint at;
    if (!settings->listen)
        return fail_key(err, "listen", "is needed: where to take calls, as tcp://HOST:PORT");
    if (!link_endpoint_parse(settings->listen, &at, err))
        return blame(err, "listen");
    settings->announce = settings->announce ? settings->announce : settings->listen;
    if (!link_endpoint_parse(settings->announce, &at, err))
        return blame(err, "announce");
    if (text_equal(at.host, "0.0.0.0"))
        return fail_key(err, "announce", "must be an address that others can dial, which %s is not",
                        settings->announce);
    return directory_check_endpoints(&settings->peers, err) || blame(err, "peers");
}

bool server_check(server_settings *settings, error *err) {
    if (!settings->model)
        return fail_key(err, "run.model", "is needed: a model's folder or hub id");
    if (!settings->key)
        return fail_key(err, "run.key", "is needed: a file from `gradpipe keygen`, the same for servers and clients");
    return read_blocks(settings, err) && check_endpoints(settings, err);
}
