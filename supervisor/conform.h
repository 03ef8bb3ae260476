/* `gradpipe conform`: tests a user's stage in real, tiny pipelines. conform_checks.c has the checks, conform_trial.c
 * runs the pipelines, and this program also plays two parts in them: the witness and the relay. */
#pragma once

int conform_main(int argc, char **argv);

/* A logger that copies facts and records to RUN.seen, and holds the run in its middle until RUN.open exists or the run
 * is told to stop, so that a check can strike while there is still training to do. */
int conform_witness_main(int argc, char **argv);

/* Stands between the stage and the rest, to do what a pipeline never does. argv[1] is `noise`, which adds messages and
 * fields that no release knows, or `probe`, which delays go, hangs up, and writes what it saw to RUN.probe. */
int conform_relay_main(int argc, char **argv);

#define CONFORM_COMMAND "GRADPIPE_CONFORM_COMMAND" /* the variable that gives the relay its stage */
enum { CONFORM_STEPS = 24, CONFORM_SAVE_EVERY = 4, CONFORM_HELD_STEP = 8, CONFORM_EXIT_SECONDS = 10 };
