/* The check on a file of a model folder that is passed on, into a checkpoint, an export or the training text, without
 * having to prove by its content that it is a model's. A cloned repository can hold a link to any file of the user's.
 */
#pragma once

#include "base/file.h"
#include "base/json.h"

/* True for a file that is absent, or is a regular one that lies, once links are followed, in `folder`, in another
 * model's folder, or in a store that names files by their hash, as the hub's cache, DVC and git-annex do. */
bool model_file_check(const char *folder, const char *name, error *err);

/* The files that go wherever a tokenizer.json goes. */
#define TOKENIZER_COMPANIONS                                                                                      \
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "vocab.json", \
        "merges.txt", "tokenizer.model"

/* Holds a tokenizer's named chat templates, such as tool_use.jinja. */
#define CHAT_TEMPLATES_FOLDER "additional_chat_templates"
/* Whether `name` is that of such a template, which is the only kind of a model's file that lies in a folder. */
bool model_file_is_template(const char *name);
/* Appends the names of those that the model's folder has. */
void model_file_list_templates(const char *folder, text_list *names);

/* Appends the content of a file that is given as {"text": CONTENT} or as {"path": FILE}. The second may have
 * `changes`, an object whose members replace those of the JSON in the file. */
bool model_file_content(const json_t *source, buffer *out, error *err);
/* Writes a model's file durably, with the folder that a template needs. */
bool model_file_write(const char *folder, const char *name, const buffer *content, error *err);
