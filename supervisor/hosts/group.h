/* What the leader's and the followers' sides share, and what hosts.c asks of each.
 *
 * Supervisors send no commands, only their whole state: when it changes, and a few times a second. So a message may be
 * lost or repeated, and a silent link can simply be closed and opened again. docs/protocol.md lists the fields. */
#pragma once

#include "base/hash.h"
#include "hosts.h"
#include "wire/link.h"

#define BEAT_SECONDS 0.25
enum { MOST_QUEUED = 64 };

/* The last state that went to one peer. */
typedef struct {
    json_t *state;
    double time;
    bool worked; /* since then */
} outbox;

typedef struct leader leader;
typedef struct follower follower;

struct host_group {
    link_key key;
    link_hub *hub;
    host_link link;
    figure instance; /* of this supervisor: random */
    json_t *name;
    const char *leader_instance, *address; /* where this host's averager listens */
    json_t *leaders_facts;                 /* the names of those that only the leader's stages publish */
    int64_t next_generation;               /* the least that this host may start */
    bool holds_go, may_go;
    double known_work_time;
    int64_t sent; /* states, to all peers */
    leader *leading;
    follower *following;
};

/* Whether this host is in a generation that has not been given up. */
bool group_is_running(const supervisor *self);
/* Whether it could start one. */
bool group_is_idle(const supervisor *self);
/* What every state begins with. */
json_t *group_state(const supervisor *self, const char *type);
/* Takes over the state, and sends it if it is new or due. */
void group_send(supervisor *self, const link_caller *to, outbox *box, json_t *state);

/* All that the hosts must agree on, by key. */
json_t *group_terms(const supervisor *self);
/* Names the first key in which a follower's terms differ from this host's. */
bool group_check_terms(const supervisor *self, const json_t *theirs, const char *who, error *err);

/* The port at which this generation's averager listens, or 0. */
int64_t group_listening_port(const supervisor *self);
/* Gives this generation's stages a fact, unless they have it. Takes over the value. */
void group_give_fact(supervisor *self, const char *name, json_t *value);
/* A fact's value in this generation, or NULL. */
json_t *group_fact(const supervisor *self, const char *name);
/* As group_give_fact, for one that changes after go. The value is borrowed, and may be NULL. */
void group_renew_fact(supervisor *self, const char *name, const json_t *value);
/* The fact `endpoints`, from the leader's `listeners`. One without an address is at `leader_host`. */
void group_give_endpoints(supervisor *self, const json_t *listeners, const char *leader_host);
/* Gives up this generation, if one is running. */
void group_roll_back(supervisor *self);
/* group_take_work says whether a process here has done more than wait since the last call. group_see_work takes the
 * news that one on another host has. */
bool group_take_work(supervisor *self);
void group_see_work(supervisor *self);
/* Takes the `failure` or `stopped_by` in another host's state. */
void group_take_failure(supervisor *self, const json_t *state, const char *who);
void group_take_stop(supervisor *self, const json_t *state);

bool leader_open(supervisor *self, error *err);
void leader_attend(supervisor *self);
bool leader_agrees_to_start(supervisor *self);
json_t *leader_describe(const supervisor *self);
void leader_close(supervisor *self);

void follower_open(supervisor *self);
void follower_attend(supervisor *self);
bool follower_agrees_to_start(supervisor *self);
json_t *follower_describe(const supervisor *self);
int64_t follower_forward_order(supervisor *self, const json_t *order);
void follower_close(supervisor *self);
