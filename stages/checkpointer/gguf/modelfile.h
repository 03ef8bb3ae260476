/* Ollama's Modelfile for a GGUF file. Ollama does not run Jinja, so the chat template is rewritten in Go's language,
 * from what it makes of a few chats. No name, token or template can add an instruction to the file. */
#pragma once

#include "vocabulary.h"

/* Whether a Modelfile can name the file. */
bool modelfile_check_name(const char *gguf_name, error *err);

/* The caller frees it. What it cannot express is said in `notes`. */
char *modelfile_text(const gguf_text *text, const char *gguf_name, text_list *notes);
