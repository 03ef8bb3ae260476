/* `gradpipe top`: a live view of a run. It only reads files, so it cannot slow the run. */
#pragma once

int top_main(int argc, char **argv);
