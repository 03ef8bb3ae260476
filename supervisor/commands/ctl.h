/* `gradpipe ctl`: sends one request to a run's supervisor, and waits until it is carried out. */
#pragma once

int ctl_main(int argc, char **argv);
