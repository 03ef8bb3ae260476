/* `gradpipe tail`: a run's records, read from its folder, so that no viewer can slow the run. */
#pragma once

int tail_main(int argc, char **argv);
