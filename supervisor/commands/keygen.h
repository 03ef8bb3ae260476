/* `gradpipe keygen`. */
#pragma once

int keygen_main(int argc, char **argv);
