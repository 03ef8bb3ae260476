/* What a server says of itself. */
#pragma once

#include "compute/precision.h"
#include "remote/call.h"

typedef enum { SERVER_CHOOSING, SERVER_LOADING, SERVER_SERVING } server_state;

typedef struct {
    int64_t id; /* drawn anew by each process */
    server_state state;
    layer_range layers; /* once it has chosen */
    int64_t most_tokens, most_prompt_rows;
    precision_policy precision;
    int64_t cores; /* stands for the machine and the CPU cores that it computes on; 0 on a GPU */
    /* Once it serves. */
    double speed;   /* as a holder's */
    figure weights; /* fingerprint_of its layers */
    /* For the one who asked. */
    int64_t window;         /* calls that it may have there at a time */
    int64_t held;           /* its calls that are still to be answered */
    double backlog_seconds; /* of the others' calls */
} server_card;

const char *server_state_name(server_state state);

json_t *card_describe(const server_card *card);
bool card_read(const json_t *message, server_card *out, error *err);
/* Whether the server takes a call this large. The error is worded to follow the server's name. */
bool card_check_size(const server_card *card, const call_shape *call, error *err);
