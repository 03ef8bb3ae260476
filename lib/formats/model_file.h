/* The check on a file of a model folder that is passed on, into a checkpoint, an export or the training text, without
 * having to prove by its content that it is a model's. A cloned repository can hold a link to any file of the user's.
 */
#pragma once

#include "base/file.h"

/* True for a file that is absent, or is a regular one that lies, once links are followed, in `folder`, in another
 * model's folder, or in a store that names files by their hash, as the hub's cache, DVC and git-annex do. */
bool model_file_check(const char *folder, const char *name, error *err);

/* The files that go wherever a tokenizer.json goes. */
#define TOKENIZER_COMPANIONS                                                                                      \
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "vocab.json", \
        "merges.txt", "tokenizer.model"
