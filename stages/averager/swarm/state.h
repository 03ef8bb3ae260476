/* What the files of a swarm's peer share.
 *
 * All agreement goes by *beacons*: each peer tells the others its whole position whenever that changes, and again as a
 * heartbeat, and acts on the last beacons that it has. So no message of that kind needs an answer. Bytes move only when
 * their receiver asks for them, and it asks again for what does not come.
 *
 * The leader gives each peer a *seat*, a number of its own, by which loaders with the same data deal different rows.
 *
 * joining.c finds peers, history.c tells them from strangers, members.c loses them, beacons.c
 * keeps them informed, leading.c calls a round and round.c carries it out, transfer.c moves bytes,
 * catch_up.c follows a better chain, lending.c serves those who do, orders.c directs the trainers,
 * and view.c tells the user. */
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
/* In the first two a peer has no commit yet. REMEMBERED: it had, but ended before it saved one. RESUMED: some peer of
 * this history has started from a checkpoint of it. */
enum { HISTORY_PROPOSED, HISTORY_REMEMBERED, HISTORY_BEGUN, HISTORY_RESUMED, HISTORY_PHASES };
enum { LENDS_NOT, LENDS_LATE, LENDS_AT_ONCE };

/* It travels as its integers, in order; a later release may add more. */
typedef struct {
    chain_head head;
    int64_t made_by, phase;
    int64_t reachable; /* someone has called it */
    int64_t running;   /* it has seen a commit */
    int64_t count;     /* the members at its head, while it gathers */
    int64_t seats;     /* given out so far */
    int64_t leader, batch;
    int64_t lends, donor, log_is_full;
    int64_t call;        /* as the leader */
    int64_t all_batches; /* `batch`, summed over the peers that it knows to take part */
    int64_t history, history_phase;
    /* The rest matters only between a peer and its leader; `weights` to all, after the last step. */
    int64_t weights; /* the hash of its trainers', if they are at its head; else 0 */
    int64_t attempt, failed;
    int64_t seat, grant; /* each plus one; the second is the receiver's, from its leader */
    int64_t rows, targets;
    int64_t held;  /* it will add no more rows */
    int64_t fills; /* its contribution completes a round, whatever its rows */
    /* A change in these alone waits for the next beacon; in the first, unless it is large. */
    int64_t brings; /* its rows, with those that are worth waiting for */
    int64_t speed, oldest_step;
} beacon;

/* What is fetched, and by which key: a contributor's share of an owner's part, and the owner's sum, by the plan; a
 * whole commit, by its parent; a state, by a number of the receiver's own. */
typedef enum { BLOB_PART, BLOB_RESULT, BLOB_COMMIT, BLOB_STATE, BLOB_KINDS } blob_kind;

typedef struct {
    int64_t key;              /* 0 if nothing is being fetched */
    int64_t have, asked, end; /* offsets in the blob */
    bool is_new;              /* the next want starts over from `have` */
    bool asked_again;         /* for a piece that was missed, so the strays behind it ask no more */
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
    bool has_called; /* this peer, which is therefore reachable */
    bool in_touch;   /* something has come from it lately, */
    bool linked;     /* and a beacon too */
    bool has_left;
    bool is_stranger; /* its last beacon was of another history */
    double heard_time, told_time, refused_until;
    double credit, credit_time; /* for messages */
    beacon said, told;          /* the last from it, and the last to it */
    int64_t said_number;        /* of the first; 0 before any */
    int64_t told_directory;     /* the swarm's `directory` as it last got it; -1 if it must get it at once */
    int64_t beats;              /* heartbeats sent to it */
    json_t *links, *sums;       /* that it gave its leader, once held */
    fetch fetches[BLOB_KINDS];
    offer offers[BLOB_KINDS];
    int64_t window;                      /* how many bytes it may have under way for a fetch */
    int64_t borrowed_key, borrowed_loan; /* its key for the state that it downloads, and that loan's number */
    int64_t grant;                       /* a seat from this peer as the leader, until it says that it has it */
    double waited_seconds;               /* by this peer as the leader, since it was last in a plan */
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

/* A blob's next bytes, from its holder. With none, they are not ready yet. */
typedef struct {
    const char *bytes;
    int64_t size;
    json_t *about; /* with the first of a commit or a state */
    bool is_gone, is_misshapen;
} supply;

struct swarm {
    swarm_settings settings;
    swarm_io io;
    double now, attended_time;
    int64_t drawn;
    error failure;
    bool has_failed;

    VECTOR(peer *) peers;
    VECTOR(endpoint) endpoints;
    int64_t directory;   /* counts the changes to the list of listening peers that it passes on */
    int64_t beacons;     /* sent so far */
    bool joined;         /* it has met a member, or founded the swarm */
    bool gathered;       /* min_peers no longer holds it up */
    bool has_met;        /* any peer, ever */
    bool is_cut_off;     /* its last peer went without a word */
    double lonely_time;  /* when that was */
    double unheard_time; /* since when a newcomer has had no peer */
    double complained_time, recent_targets;

    beacon own;
    chain chain;
    pool pool;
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
        double open_time, deadline; /* the second is 0 until there are rows enough */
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
        int futile;                 /* downloads in this spell behind, from the first that was whole or too slow */
        int64_t from_step, commits; /* of this spell behind */
    } behind;

    struct {
        const char *state;
        json_t *about;
        int64_t number, step;
        bool is_wanted;
        double used_time;
    } loan;
    double served_time;
};

#define EACH_LINKED(each, self)                                                       \
    for (size_t each##_index = 0; each##_index < (self)->peers.count; each##_index++) \
        for (peer *each = (self)->peers.items[each##_index]; each && each->linked; each = NULL)

static inline bool is_at_head(const swarm *self, const beacon *said) {
    return said->head.hash == self->chain.head.hash;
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

/* ---- members.c ---- */

peer *members_find(const swarm *self, int64_t id);
/* NULL if there is no room. */
peer *members_add(swarm *self, int64_t id);
peer *members_linked(const swarm *self, int64_t id);
int64_t members_count(const swarm *self); /* with this one */
void members_link(swarm *self, peer *it);
void members_lose(swarm *self, peer *it, const char *how);
/* For a while, nothing of its is taken. */
void members_refuse(swarm *self, peer *it, const char *format, ...) PRINTF_LIKE(3);
/* Returns whether it could pay for a message. */
bool members_charge(swarm *self, peer *it, double cost);
void members_attend(swarm *self);
void members_free(swarm *self);

/* ---- joining.c ---- */

/* NULL if it is no endpoint. */
endpoint *joining_learn(swarm *self, const char *text);
/* `hello` and `welcome`. */
bool joining_hear(swarm *self, const letter *got);
void joining_attend(swarm *self);
/* Whether it may train without having met anyone. */
bool joining_may_found(const swarm *self);
char *joining_trouble(const swarm *self);
/* The endpoint of that peer, if this one has yet to join and looks for its swarm there; else NULL. */
const endpoint *joining_sought_at(const swarm *self, const peer *it);

/* ---- history.c ---- */

/* `head` is that of the trainers' first question, or NULL. */
void history_start(swarm *self, const json_t *head);
/* Hears of a peer's history. False if it is a stranger, whose beacon then counts for nothing. */
bool history_admits(swarm *self, peer *from, const beacon *said);
/* With a commit or a state from that peer. */
void history_take(swarm *self, const peer *from);
/* With any commit. */
void history_begin(swarm *self);
/* Adds it to a head that the trainers will save. */
void history_mark(const swarm *self, json_t *head);

/* ---- beacons.c ---- */

void beacons_hear(swarm *self, peer *from, const letter *got);
void beacons_send(swarm *self);

/* ---- leading.c ---- */

void leading_elect(swarm *self);
const beacon *leading_beacon(const swarm *self); /* of the leader, if that is at this head; else NULL */
/* The hash that most trainers at this head have. */
int64_t leading_agreed_weights(const swarm *self);
/* Whom the leader has to wait for, or NULL. */
const peer *leading_awaited(const swarm *self);
/* Both do nothing on another peer than the leader. */
void leading_call(swarm *self);
void leading_plan(swarm *self);

/* ---- round.c ---- */

void round_begin(swarm *self, peer *leader, json_t *plan);
void round_abandon(swarm *self);
/* Before the fetches from it are dropped. */
void round_lose(swarm *self, const peer *lost);
/* The step that a round after `step` leads to. */
int64_t round_next_step(const swarm *self, int64_t step);
void round_attend(swarm *self);
supply round_supply(swarm *self, blob_kind kind, const offer *asked);
bool round_take(swarm *self, peer *from, blob_kind kind, int64_t offset, const char *bytes, int64_t size);
/* Takes it over. */
void round_commit(swarm *self, commit made);

/* ---- transfer.c ---- */

enum { PIECE_BYTES = 64 << 10, FIRST_WINDOW_BYTES = 4 * PIECE_BYTES };

void transfer_begin(const swarm *self, fetch *it, int64_t key, int64_t first, int64_t end);
void transfer_hear_want(swarm *self, peer *from, const letter *got);
void transfer_hear_piece(swarm *self, peer *from, const letter *got);
void transfer_attend(swarm *self);

/* ---- catch_up.c ---- */

/* Settles the phase. */
void catch_up_attend(swarm *self);
bool catch_up_take(swarm *self, peer *from, blob_kind kind, json_t *about, const char *bytes, int64_t size);
void catch_up_hear_gone(swarm *self, peer *from, blob_kind kind);
/* The trainers' weights are not the swarm's. Returns whether there is anyone to take them from. */
bool catch_up_on_drift(swarm *self);
/* At the end. */
void catch_up_warn_if_apart(swarm *self);

/* ---- lending.c ---- */

supply lending_supply(swarm *self, peer *to, blob_kind kind, const offer *asked);
void lending_begin(swarm *self, const char *state, json_t *about);
void lending_end(swarm *self);
/* Trims the log. */
void lending_attend(swarm *self);
bool lending_log_is_full(const swarm *self);

/* ---- orders.c ---- */

/* Brings the beacon's account of this peer's contribution up to date. */
void orders_take_stock(swarm *self);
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
