/* What the files of a swarm's peer share. A *peer* is one process of the swarm, and a *member* is a peer that takes
 * part in a round.
 *
 * Peers agree by exchanging their *status*, in the message `beacon`. Each sends its whole status whenever that changes,
 * and again as a heartbeat, and acts on the last status that it has of each other peer. So a status needs no answer.
 * Bytes move only when their receiver asks for them, and it asks again for what does not come.
 *
 * The leader gives each peer a *data rank*, which the trainers' protocol calls `seat`. Loaders that have the same data
 * use it to give their peers different rows.
 *
 * joining.c finds peers, history.c tells them from another experiment's, peers.c keeps their list, and statuses.c
 * exchanges the statuses. leading.c plans a round, round.c carries it out, and transfer.c moves its bytes. catch_up.c
 * follows a better chain, and donor.c serves the peers that do so. orders.c directs the trainers, and view.c reports to
 * the user. */
#pragma once

#include "swarm.h"

typedef enum {
    PEER_JOINING,
    PEER_GATHERING, /* for min_peers */
    PEER_CURRENT,   /* it knows of no better chain */
    PEER_REPLAYING,
    PEER_DOWNLOADING,
    PEER_RESTING, /* behind, until its own trainers move */
    PEER_PHASES
} peer_phase;

enum { LEADER_OPEN, LEADER_CLOSING, LEADER_SHORT /* the peers' own estimates stop them too soon */ };
/* PROPOSED: the peer has no commit yet. REMEMBERED: it had one, but ended before it saved a checkpoint. BEGUN: it has a
 * commit. RESUMED: some peer of this history has started from a checkpoint of it. */
enum { HISTORY_PROPOSED, HISTORY_REMEMBERED, HISTORY_BEGUN, HISTORY_RESUMED, HISTORY_PHASES };
enum { DONATES_NOT, DONATES_LATE, DONATES_AT_ONCE };

/* A peer's status. It is sent as its integers, in this order; a later release may add more. */
typedef struct {
    chain_head head;
    int64_t made_by, phase;
    int64_t reachable;  /* someone has called it */
    int64_t running;    /* it has seen a commit */
    int64_t count;      /* the members at its head, while it gathers */
    int64_t data_ranks; /* given out so far */
    int64_t leader, batch;
    int64_t donates, donor, log_is_full;
    int64_t call;        /* as the leader */
    int64_t all_batches; /* `batch`, summed over the peers that it knows to take part */
    int64_t history, history_phase;
    /* The fields below matter only between a peer and its leader. After the last step, `weights` matters to all
     * peers. */
    int64_t weights; /* the hash of its trainers', if they are at its head; else 0 */
    int64_t attempt, failed;
    int64_t data_rank, grant; /* each plus one. A leader gives the receiver its rank in `grant` */
    int64_t rows, targets;
    int64_t held;  /* it will add no more rows */
    int64_t fills; /* its contribution completes a round, whatever its rows */
    /* A change in only the fields below is sent with the next heartbeat, except a large change in `brings`. */
    int64_t brings; /* its rows, with those that are worth waiting for */
    int64_t speed, oldest_step;
} peer_status;

/* What can be fetched. PART is a contributor's share of an owner's part, and RESULT the owner's sum; the key of both is
 * the plan's id. COMMIT is a whole commit, whose key is its parent. STATE is the trainers' state, whose key the
 * receiver chooses. */
typedef enum { BLOB_PART, BLOB_RESULT, BLOB_COMMIT, BLOB_STATE, BLOB_KINDS } blob_kind;

typedef struct {
    int64_t key;              /* 0 if nothing is being fetched */
    int64_t have, asked, end; /* offsets in the blob */
    bool is_new;              /* the next want starts over from `have` */
    bool asked_again;         /* a piece was missed and asked for again, so later pieces need not ask */
    double moved_time, asked_time, retry_seconds;
    int64_t timed_end; /* of the window that is being timed, */
    double timed_time; /* and when it was asked for */
} fetch;

/* The holder's side of a fetch. */
typedef struct {
    int64_t key, next, allowed, end;
} offer;

typedef struct {
    int64_t id;
    char *address; /* its endpoint, or else its host; NULL for one that only plans have named */
    bool listens;
    bool has_called; /* it has dialled this peer, which is therefore reachable */
    bool in_touch;   /* something has come from it lately, */
    bool linked;     /* and a status too */
    bool has_left;
    bool is_foreign; /* its last status was of another history */
    double heard_time, sent_time, refused_until;
    double credit, credit_time;      /* for messages */
    peer_status status, sent_status; /* the last received from it, and the last sent to it */
    int64_t status_number;           /* of `status`; 0 before any */
    int64_t sent_directory;          /* the swarm's `directory` as it last got it; -1 if it must get it at once */
    int64_t beats;                   /* heartbeats sent to it */
    json_t *links, *sums;            /* that it gave its leader, once held */
    fetch fetches[BLOB_KINDS];
    offer offers[BLOB_KINDS];
    int64_t window;                          /* how many bytes it may have under way for a fetch */
    int64_t download_key, download_snapshot; /* its key for the state that it downloads, and that snapshot's number */
    int64_t grant;         /* a data rank from this peer as the leader, until it says that it has it */
    double waited_seconds; /* by this peer as the leader, since it was last in a plan */
    double recent_targets;
    int64_t speed;
} peer;

typedef struct {
    char *text;
    bool is_seed, is_remembered, is_own;
    int64_t peer; /* who last answered there */
    call_outcome outcome;
    double outcome_time, greeted_time, opened_time, heard_time;
} endpoint;

/* The next bytes of a blob, from the peer that holds it. No bytes means that they are not ready yet. */
typedef struct {
    const char *bytes;
    int64_t size;
    json_t *about; /* with the first of a commit or a state */
    bool is_gone, is_misshapen;
} blob_piece;

struct swarm {
    swarm_settings settings;
    swarm_io io;
    double now, attended_time;
    int64_t drawn;
    error failure;
    bool has_failed;

    VECTOR(peer *) peers;
    VECTOR(endpoint) endpoints;
    int64_t directory;     /* counts the changes to the list of listening peers that it passes on */
    int64_t statuses_sent; /* sent so far */
    bool joined;           /* it has met a member, or founded the swarm */
    bool gathered;         /* min_peers no longer holds it up */
    bool has_met;          /* any peer, ever */
    bool is_cut_off;       /* its last peer went without a word */
    double cut_off_time;   /* when that was */
    double unheard_time;   /* since when a newcomer has had no peer */
    double warned_time, recent_targets;

    peer_status own;
    chain chain;
    accumulator accumulator;
    char *scratch, *packed; /* a piece each */

    /* The trainers. */
    struct {
        json_t *question, *order;
        chain_head at;
        int64_t weights, local_steps;
        enum { TRAINER_ELSEWHERE, TRAINER_COMPUTING, TRAINER_HANDING_OVER, TRAINER_ADOPTING } doing;
        bool is_late;
        double order_time, pace; /* the seconds of a batch */
        double end_time;
    } trainer;

    /* What this peer has for the next round. */
    struct {
        json_t *sums;
        bool tried, gave_up, handed_over;
        double open_time, deadline; /* the deadline is 0 until there are enough rows */
    } share;

    struct {
        round_plan plan;
        char *result;
        int64_t summed; /* blocks of its own part */
    } round;

    struct {
        int64_t source; /* whom it replays from */
        struct {
            int64_t parent; /* of a commit that was asked for in vain, */
            int64_t peer;   /* from this one, */
            bool twice;     /* and from another, after which it takes a state instead */
        } lacking;
        commit coming;
        chain_head unreached; /* the best that it has heard of, until it is there */
        bool has_drifted;
        int64_t donor, key, have;
        char *room;
        json_t *about;                          /* of the state that is coming, */
        json_t *adopted;                        /* and of one that the trainers have yet to get */
        double download_time, download_seconds; /* since when; how long the last took */
        /* Downloads since it fell behind, counted from the first that was whole or too slow. */
        int futile;
        int64_t from_step, commits; /* since it fell behind */
    } behind;

    struct {
        const char *state;
        json_t *about;
        int64_t number, step;
        bool is_wanted;
        double used_time;
    } snapshot;
    double served_time;
};

#define EACH_LINKED(each, self)                                                       \
    for (size_t each##_index = 0; each##_index < (self)->peers.count; each##_index++) \
        for (peer *each = (self)->peers.items[each##_index]; each && each->linked; each = NULL)

static inline bool is_at_head(const swarm *self, const peer_status *status) {
    return status->head.hash == self->chain.head.hash;
}

static inline double heartbeat_seconds(const swarm *self) {
    return self->settings.timeout / 10;
}

/* The longest that the swarm waits for a peer that is behind, or for bytes from one that lives. */
static inline double patience_seconds(const swarm *self) {
    return 3 * self->settings.timeout;
}

/* ---- swarm.c ---- */

void swarm_set_time(swarm *self, double now);
int64_t swarm_draw_id(swarm *self);
json_t *swarm_message(const swarm *self, const char *type, json_t *fields);
void swarm_send(swarm *self, const peer *to, const char *type, json_t *fields);
void swarm_give_up(swarm *self, error_kind kind, const char *key, const char *format, ...) PRINTF_LIKE(4);

/* ---- peers.c ---- */

peer *peers_find(const swarm *self, int64_t id);
/* NULL if there is no room. */
peer *peers_add(swarm *self, int64_t id);
peer *peers_linked(const swarm *self, int64_t id);
int64_t peers_count(const swarm *self); /* with this one */
void peers_link(swarm *self, peer *it);
void peers_lose(swarm *self, peer *it, const char *how);
/* Ignores the peer's messages for a while. */
void peers_refuse(swarm *self, peer *it, const char *format, ...) PRINTF_LIKE(3);
/* The rate limit: takes `cost` from the peer's credit, and returns whether there was enough. */
bool peers_charge(swarm *self, peer *it, double cost);
void peers_attend(swarm *self);
void peers_free(swarm *self);

/* ---- joining.c ---- */

/* NULL if it is no endpoint. */
endpoint *joining_learn(swarm *self, const char *text);
/* `hello` and `welcome`. */
bool joining_receive(swarm *self, const peer_message *got);
void joining_attend(swarm *self);
/* Whether it may train without having met anyone. */
bool joining_may_found(const swarm *self);
char *joining_trouble(const swarm *self);
/* The endpoint of that peer, if this one has yet to join and looks for its swarm there; else NULL. */
const endpoint *joining_sought_at(const swarm *self, const peer *it);

/* ---- history.c ---- */

/* `head` is that of the trainers' first question, or NULL. */
void history_start(swarm *self, const json_t *head);
/* Takes note of a peer's history. False if that is another experiment's, and then its status is to be ignored. */
bool history_admits(swarm *self, peer *from, const peer_status *status);
/* Call it when a commit or a state is taken from that peer. */
void history_take(swarm *self, const peer *from);
/* Call it for every commit. */
void history_begin(swarm *self);
/* Adds it to a head that the trainers will save. */
void history_mark(const swarm *self, json_t *head);

/* ---- statuses.c ---- */

void statuses_receive(swarm *self, peer *from, const peer_message *got);
void statuses_send(swarm *self);

/* ---- leading.c ---- */

void leading_elect(swarm *self);
const peer_status *leading_status(const swarm *self); /* of the leader, if that is at this head; else NULL */
/* The hash that most trainers at this head have. */
int64_t leading_agreed_weights(const swarm *self);
/* Whom the leader has to wait for, or NULL. */
const peer *leading_awaited(const swarm *self);
/* Both do nothing unless this peer is the leader. */
void leading_call(swarm *self);
void leading_plan(swarm *self);

/* ---- round.c ---- */

void round_begin(swarm *self, peer *leader, json_t *plan);
void round_abandon(swarm *self);
/* Call it before the fetches from that peer are dropped. */
void round_lose(swarm *self, const peer *lost);
/* The step that a round after `step` leads to. */
int64_t round_next_step(const swarm *self, int64_t step);
void round_attend(swarm *self);
blob_piece round_next_piece(swarm *self, blob_kind kind, const offer *asked);
bool round_take(swarm *self, peer *from, blob_kind kind, int64_t offset, const char *bytes, int64_t size);
/* Takes it over. */
void round_commit(swarm *self, commit made);

/* ---- transfer.c ---- */

enum { PIECE_BYTES = 64 << 10, FIRST_WINDOW_BYTES = 4 * PIECE_BYTES };

void transfer_begin(const swarm *self, fetch *it, int64_t key, int64_t first, int64_t end);
void transfer_receive_want(swarm *self, peer *from, const peer_message *got);
void transfer_receive_piece(swarm *self, peer *from, const peer_message *got);
void transfer_attend(swarm *self);

/* ---- catch_up.c ---- */

/* Settles the phase. */
void catch_up_attend(swarm *self);
bool catch_up_take(swarm *self, peer *from, blob_kind kind, json_t *about, const char *bytes, int64_t size);
void catch_up_receive_gone(swarm *self, peer *from, blob_kind kind);
/* The trainers' weights are not the swarm's. Returns whether there is anyone to take them from. */
bool catch_up_on_drift(swarm *self);
/* At the end. */
void catch_up_warn_if_apart(swarm *self);

/* ---- donor.c ---- */

blob_piece donor_next_piece(swarm *self, peer *to, blob_kind kind, const offer *asked);
void donor_keep_snapshot(swarm *self, const char *state, json_t *about);
void donor_drop_snapshot(swarm *self);
/* Trims the log. */
void donor_attend(swarm *self);
bool donor_log_is_full(const swarm *self);

/* ---- orders.c ---- */

/* Brings the status's account of this peer's contribution up to date. */
void orders_update_status(swarm *self);
void orders_decide(swarm *self);
/* Drops what this peer has for the next round. */
void orders_leave_out(swarm *self, const char *reason);
/* The head has moved. `counted` says whether this peer's rows are in it. */
void orders_open_round(swarm *self, bool counted);

/* ---- view.c ---- */

typedef struct {
    char text[320];
} peer_name;

figure view_id(int64_t id);
peer_name view_name(const peer *it);
/* Takes over the fields, which may be NULL. */
void view_record(swarm *self, const char *event, json_t *fields, const char *format, ...) PRINTF_LIKE(4);
void view_count_commit(swarm *self, const round_plan *plan);
