"""The other files' language models, inside the wrappers that they are published in. The towers have modules with the
same names as the language model's, and peft's all-linear gives those a LoRA too."""

from dataclasses import replace

from families import dense, gemma4, hybrid, phi3_ministral
from family_case import FAMILY_SHAPE, FamilyCase

TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = TOWER | {"image_size": 8, "patch_size": 4}
GEMMA4_TOWERS = {
    "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4},
    "audio_config": {key: TOWER[key] for key in TOWER if key != "intermediate_size"} | {"output_proj_dims": 8},
}
UNIFIED_TOWERS = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
    "audio_config": {"audio_embed_dim": 8},
}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48}
QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
MISTRAL = FamilyCase({**FAMILY_SHAPE, "model_type": "mistral", "sliding_window": None, "rope_theta": 700.0})


def wrapped(kind, inner, long=True, text=None, **outer):
    config = {"model_type": kind, "text_config": inner.config | (text or {}), **outer}
    return replace(inner, config=config, loader="AutoModelForImageTextToText", long=long)


CASES = {
    "wrapped_gemma3": wrapped(
        "gemma3", dense.CASES["gemma3"], long=False, vision_config=PATCHES, mm_tokens_per_image=4, eos_token_id=[256, 0]
    ),
    "wrapped_gemma4": wrapped("gemma4", gemma4.CASES["gemma4"], **GEMMA4_TOWERS),
    "wrapped_gemma4_unified": wrapped(
        "gemma4_unified", gemma4.CASES["gemma4_unified"], text={"pad_token_id": 0}, **UNIFIED_TOWERS
    ),
    "wrapped_qwen3_5": wrapped("qwen3_5", hybrid.CASES["qwen3_5"], vision_config=QWEN_TOWER, tie_word_embeddings=True),
    "wrapped_qwen3_5_moe": wrapped("qwen3_5_moe", hybrid.CASES["qwen3_5_moe_packed"], vision_config=QWEN_TOWER),
    # The outer key decides, though the language model's own is true.
    "wrapped_ministral3": wrapped(
        "mistral3", phi3_ministral.CASES["ministral3"], vision_config=PATCHES, tie_word_embeddings=False
    ),
    "wrapped_mistral": wrapped("mistral3", MISTRAL, vision_config=PATCHES),
}
