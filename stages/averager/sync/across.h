/* An averager's links to the other hosts' averagers: connecting to them, and noticing when one is lost. */
#pragma once

#include "mesh.h"
#include "wire/stage.h"

typedef struct {
    stage *stage;
    mesh *mesh; /* NULL on one host */
    link_key key;
    figure *names;         /* by host, for stage_waits_for */
    double patience;       /* seconds of silence after which a host counts as lost */
    double listening_time; /* since when this process has been listening without a break */
    double attended_time;
} across;

/* Returns once every other host has been heard from. */
bool across_open(across *self, stage *owner, device *host, error *err);
/* Ends the process when a link is lost, so that all hosts roll back. */
void across_attend(across *self);
/* The name of a host that it is waiting for, or NULL. */
const char *across_awaited(const across *self);
/* As stage_wait. */
void across_wait(across *self, const port *watched);
