"""The families' cases at widths that are whole 4-bit blocks."""

from dataclasses import replace

from family_case import FAMILY_CASES

WIDTHS = {
    **dict.fromkeys(["hidden_size", "n_embd", "dim"], 128),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 192),
    "swiglu_limit": 50.0,  # among this many values, rounding would put some on the other side of a low one
}
# Their weights are drawn as for the narrow cases, which makes attention so sharp that it magnifies rounding.
SMALL_RATE = 0.005


def widen(config):
    wide = {key: WIDTHS.get(key, value) for key, value in config.items()}
    if config.get("model_type") == "phi3":  # its factors of RoPE are listed for one width of the heads
        wide |= {
            "hidden_size": 192,
            "num_attention_heads": 192 // config["hidden_size"] * config["num_attention_heads"],
        }
    return wide | ({"text_config": widen(config["text_config"])} if "text_config" in config else {})


def wide_case(name):
    return replace(FAMILY_CASES[name], config=widen(FAMILY_CASES[name].config))
