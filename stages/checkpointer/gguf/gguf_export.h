/* `gradpipe export MODEL OUT.gguf`: one file for llama.cpp, and a Modelfile for Ollama beside it.
 *
 *   architecture.c, positions.c   the model's keys, and what llama.cpp cannot run
 *   tensors.c, tensor_data.c      the tensors' names, order and types, and streaming them
 *   vocabulary.c, splitting.c     the tokenizer, the template and the stop tokens
 *   modelfile.c                   the Modelfile */
#pragma once

#include "tensors.h"

/* `out` with .Modelfile in place of .gguf. */
file_path gguf_modelfile_path(const char *out);

/* `folder` is a model's, an adapter's, or a checkpoint of either. Nothing is replaced, and `out` appears whole or not
 * at all. `notes` gets a sentence for each way in which llama.cpp or Ollama will differ from gradpipe, and
 * one that says which base is merged if that is quantised. */
bool gguf_export(const char *folder, const char *out, gguf_quant quant, quantize_choice base, text_list *notes,
                 error *err);
