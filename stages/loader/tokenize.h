/* `gradpipe tokenize TOKENIZER`: JSON strings on standard input, JSON arrays of ids on standard output. */
#pragma once

/* argv[0] is "tokenize". Returns the exit code. */
int tokenize_main(int argc, char **argv);
