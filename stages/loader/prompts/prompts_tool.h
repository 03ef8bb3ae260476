/* `gradpipe-loader prompts`, the loader's half of `gradpipe generate --input`; see wire/prompts.h. */
#pragma once

int prompts_main(int argc, char **argv);
