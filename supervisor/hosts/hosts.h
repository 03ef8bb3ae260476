/* One run on several hosts: what the rest of the supervisor asks of the group. On one host, `self->group` is NULL and
 * each of these does nothing, or allows everything.
 *
 * Host 0 *leads*: it alone runs the stages that write checkpoints and records, numbers the generations, says go and
 * decides how the run ends. The others *follow*. */
#pragma once

#include "supervisor/run/supervisor.h"

/* Before the run folder is touched: settles this host's place, and refuses a pipeline that cannot span hosts. */
bool hosts_prepare(supervisor *self, error *err);
/* Call it once the run folder is locked. The first generation then waits for the other hosts, as after a rollback. */
bool hosts_open(supervisor *self, error *err);
/* Tells the others how the run ended here. */
void hosts_close(supervisor *self);

bool hosts_follows(const supervisor *self);
/* Whether a stage's death leaves the other hosts' stages without a partner. */
bool hosts_depend_on(const supervisor *self, const pipeline_stage *owner);

/* Returns how long the loop may sleep, which is no longer than the loop asks for. */
double hosts_prepare_wait(supervisor *self, descriptor_list *list, double seconds);
void hosts_attend(supervisor *self);

/* Call it once no process is left here. Says whether all hosts start the next generation now. */
bool hosts_agree_to_start(supervisor *self);
void hosts_add_to_hello(const supervisor *self, json_t *hello);
/* Call it once all processes here are ready. If it says no, generation_on_all_ready is called again once it would say
 * yes. */
bool hosts_agree_to_go(supervisor *self);

/* For a follower: passes an order on to the leader's trainer, and returns its ticket. */
int64_t hosts_forward_order(supervisor *self, json_t *order); /* takes it over */
/* For a follower, which has no logger. */
void hosts_forward_warning(supervisor *self, const char *stage, const char *text);

/* For status.json: each host's rank, name and state. NULL on one host. */
json_t *hosts_describe(const supervisor *self);
