/* `gradpipe generate`: continues a prompt, to see what a model has learned. */
#pragma once

int generate_main(int argc, char **argv);
