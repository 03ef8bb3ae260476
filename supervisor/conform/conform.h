/* `gradpipe conform`: tests a user's stage in real, tiny pipelines. checks.c has the checks,
 * candidate.c the pipelines' settings, and trial.c runs them. This program also plays two parts in
 * them: the observer and the relay. */
#pragma once

int conform_main(int argc, char **argv);

/* A logger that copies facts and records to RUN.seen. */
int conform_observer_main(int argc, char **argv);

/* Stands between a stage and the rest, to do what a pipeline never does. argv[1] says what:
 *
 *   noise         adds messages and fields that no release knows
 *   probe         delays go, hangs up, and writes what it saw to RUN.probe
 *   gate          keeps a trainer from the batches after CONFORM_HELD_STEP, so that a check can strike while there is
 *                 still training to do. It opens when RUN.open exists, or the trainer has been told to stop or pause
 *   gate-shipped  the same, round our own trainer */
int conform_relay_main(int argc, char **argv);

#define CONFORM_COMMAND "GRADPIPE_CONFORM_COMMAND" /* the variable that gives the relay its stage */
enum { CONFORM_STEPS = 24, CONFORM_SAVE_EVERY = 4, CONFORM_HELD_STEP = 10, CONFORM_EXIT_SECONDS = 10 };
