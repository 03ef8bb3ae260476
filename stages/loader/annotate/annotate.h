/* `gradpipe-loader annotate`, the loader's half of `gradpipe predict --input`; see wire/annotation.h. */
#pragma once

int annotate_main(int argc, char **argv);
