/* The check on a file of a model folder that is passed on, into a checkpoint, an export or the training text, without
 * having to prove by its content that it is a model's. A cloned repository can hold a link to any file of the user's.
 */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "hub/name.h"

/* True for a file that is absent, or is a regular one that lies, once links are followed, in `folder`, in another
 * model's folder, or in a store that names files by their hash, as the hub's cache, DVC and git-annex do. */
bool model_file_check(const char *folder, const char *name, error *err);

/* The files that go wherever a tokenizer.json goes. */
#define TOKENIZER_COMPANIONS                                                                        \
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", \
        "chat_template.json", "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model"

/* Appends the names of the model's files in CHAT_TEMPLATES_FOLDER. */
void model_file_list_templates(const char *folder, text_list *names);

/* Appends the content of a file that is given as {"text": CONTENT} or as {"path": FILE}. The second may have
 * `changes`, an object whose members replace those of the JSON in the file; a vocab.txt then stands for its
 * tokenizer.json. */
bool model_file_content(const json_t *source, buffer *out, error *err);
/* Writes a model's file durably, with the folder that a template needs. */
bool model_file_write(const char *folder, const char *name, const buffer *content, error *err);
