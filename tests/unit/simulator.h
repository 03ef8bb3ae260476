/* A swarm in one process: the real state machines, with made-up trainers, network and clocks, all decided by a seed.
 *
 * It checks as it goes that peers with one head have the same weights, and that each uncompressed sum is exactly that
 * of the contributions which its plan counts. */
#pragma once

#include "stages/averager/swarm/swarm.h"

enum { MOST_NODES = 80 };

typedef struct {
    uint64_t seed;
    int64_t steps, target_rows, local_steps, min_peers;
    codec format;
    int64_t blocks;         /* of weights; 6 unless set */
    double latency, jitter; /* one way */
    double loss, repeats;   /* shares of all messages */
    int64_t padding_bytes;  /* of the state, which do not shrink */
    bool has_liar;          /* so sums and weights are not checked, and messages for nobody are dropped */
} world_settings;

typedef struct {
    bool is_outbound;
    int seed;                /* the node that it dials, unless that is itself */
    double batch_seconds;    /* of 4 rows */
    double bytes_per_second; /* towards it; 0 is no limit */
    bool has_one_batch;      /* so each ends an epoch */
    const char *model;       /* a term, if it is not the usual one */
    int64_t step;            /* that it resumes from */
    const json_t *head;      /* of the checkpoint of that step, if a swarm saved it */
    bool has_other_weights;  /* at the start */
    bool remembers_first, was_member;
    int64_t remembered_history;
} node_settings;

typedef struct node {
    struct world *world;
    node_settings settings;
    swarm_settings own;
    swarm *swarm; /* NULL once it is dead, or has ended */
    bool has_ended, is_frozen, has_news;
    error failure;
    int side; /* of a partition */
    double clock_offset, attended_time, line_time;

    /* The trainers. */
    char *state, *room, *lent; /* each starts with the weights */
    float *flat, *change;
    json_t *head, *question;
    int64_t step, local_steps;
    double ready_time;
    bool votes, was_told_of_drift;
    bool spoils_next; /* its next batch is not finite */

    int64_t messages, bytes, rows, commits, fewest_rows, most_members;
    json_t *records;
    bool dialled[MOST_NODES], is_blocked[MOST_NODES];
    double arrival[MOST_NODES];
} node;

typedef struct world {
    world_settings settings;
    int weights;
    double now;
    uint64_t draws;
    node nodes[MOST_NODES];
    int count;
    json_t *weights_by_head; /* NULL to let weights drift */
    VECTOR(struct packet *) packets;
    /* Sees a copy of each message before it is sent, and may change it and its payload. Optional. */
    void (*tamper)(node *from, const node *to, json_t *message, buffer *payload);
} world;

world *world_new(world_settings settings);
void world_free(world *self);
double world_draw(world *self); /* from 0 to 1 */

node *world_add(world *self, node_settings settings);
/* Its connections end, if `is_noticed`; else it just falls silent. */
void world_kill(world *self, node *it, bool is_noticed);

void world_run(world *self, double seconds);
/* Both fail the test if that takes an hour. */
void world_run_to_step(world *self, const node *it, int64_t step);
/* Also checks that all who ended have the same weights. */
void world_run_to_end(world *self);

/* Its records of an event whose message has these words. */
int node_count_records(const node *self, const char *event, const char *words);
