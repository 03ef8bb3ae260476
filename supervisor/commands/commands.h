/* The commands that take a manifest. argv[0] is the command's name, and the result is the exit code. */
#pragma once

/* Stopped early with a checkpoint: the same command resumes. */
enum { EXIT_STOPPED = 75 };

int run_main(int argc, char **argv);
int check_main(int argc, char **argv);
int data_main(int argc, char **argv);
int eval_main(int argc, char **argv);
int new_main(int argc, char **argv);
