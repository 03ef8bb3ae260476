"""The other files' language models, inside the wrappers that they are published in. The towers have modules with the
same names as the language model's, and peft's all-linear gives those a LoRA too."""

from dataclasses import replace

from families import dense, dense_rope
from family_case import FAMILY_SHAPE, FamilyCase

TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 8, "patch_size": 4}
MISTRAL = FamilyCase({**FAMILY_SHAPE, "model_type": "mistral", "sliding_window": None, "rope_theta": 700.0})


def wrapped(kind, inner, long=True, **outer):
    config = {"model_type": kind, "text_config": inner.config, **outer}
    return replace(inner, config=config, loader="AutoModelForImageTextToText", long=long)


CASES = {
    "wrapped_gemma3": wrapped(
        "gemma3", dense.CASES["gemma3"], long=False, vision_config=PATCHES, mm_tokens_per_image=4, eos_token_id=[256, 0]
    ),
    # The outer key decides, though the language model's own is true.
    "wrapped_ministral3": wrapped(
        "mistral3", dense_rope.CASES["ministral3"], vision_config=PATCHES, tie_word_embeddings=False
    ),
    "wrapped_mistral": wrapped("mistral3", MISTRAL, vision_config=PATCHES),
}
