"""Small configs of the vision models other than transformers' ResNet, on the standard library alone."""

from resnets import resnet_run

TRANSFORM = {"input_size": [3, 16, 16], "crop_pct": 1.0, "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}
TIMM_BASIC = {
    "architecture": "resnet18",
    "num_classes": 7,
    "model_args": {"layers": [1, 2, 1, 1], "channels": [8, 8, 12, 16]},
    "pretrained_cfg": TRANSFORM,
}
TIMM_WIDE = TIMM_BASIC | {
    "architecture": "wide_resnet50_2",
    "model_args": {"layers": [2, 1, 1, 1], "channels": [3, 4, 4, 5]},
}

VIT = {
    "model_type": "vit",
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 37,
    "image_size": 16,
    "patch_size": 4,
}
# Its 82 tokens are more than one tile of attention, and its patches leave two pixels over.
ODD_VIT = VIT | {
    "image_size": [29, 29],
    "patch_size": [3, 3],
    "num_channels": 1,
    "num_attention_heads": 2,
    "head_dim": 20,
    "qkv_bias": False,
    "hidden_act": "gelu_new",
    "layer_norm_eps": 1e-3,
}


def vit_run(base, name="run", config=VIT, **settings):
    """Its random weights are large enough for every part of the model to matter."""
    usual = {"loader__image_size": None, "trainer__optimizer": "sgd", "trainer__lr": 0.05, "run__steps": 3}
    return resnet_run(base, name, config | {"initializer_range": 0.15}, **usual | settings)
