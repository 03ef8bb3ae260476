"""Tiny Llamas around any tokenizer, for the tests of GGUF files. Their weights are constant."""

import json
import shutil

from harness import write_json, write_safetensors
from tiny_tokenizers import write_tokenizer


def tiny_model(folder, tokenizer, template=None, first_weight=0.5, **files):
    """`tokenizer` is a folder or a tokenizer.json's content. Each keyword is a further JSON file."""
    if isinstance(tokenizer, dict):
        write_tokenizer(folder, tokenizer, **files)
    else:
        folder.mkdir()
        for path in [*tokenizer.glob("*token*.json"), *tokenizer.glob("*.jinja")]:
            shutil.copyfile(path, folder / path.name)
        for name, value in files.items():
            write_json(folder / f"{name}.json", value)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    words = json.loads((folder / "tokenizer.json").read_text())
    size = max([len(words["model"]["vocab"]), *(each["id"] + 1 for each in words["added_tokens"])]) + 3
    config = {"model_type": "llama", "vocab_size": size, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}
    write_json(folder / "config.json", config)
    matrices = [*(f"self_attn.{each}" for each in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    tensors = {f"model.layers.0.{name}_proj.weight": ([8, 8], [first_weight] + [0.5] * 63) for name in matrices}
    tensors |= {f"model.{name}.weight": ([8], [1.0] * 8) for name in norms}
    write_safetensors(
        folder / "model.safetensors", tensors | {"model.embed_tokens.weight": ([size, 8], [0.5] * 8 * size)}
    )
    return folder
