/* A vocab.txt, which older BERT folders have in place of a tokenizer.json: one token a line, in the order of the ids.
 */
#pragma once

#include "base/file.h"
#include "base/json.h"

#define VOCAB_FILE "vocab.txt"

/* The folder's tokenizer.json, or its vocab.txt if it has only that. The file need not exist. */
file_path vocab_file_or_tokenizer(const char *folder);
/* By its name. */
bool vocab_file_is(const char *path);

/* Reads it as a tokenizer.json that has a WordPiece model and no other parts. */
bool vocab_file_read(const char *path, json_t **out, error *err);
