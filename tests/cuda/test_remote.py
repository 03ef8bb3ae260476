"""Remote blocks with the CUDA back end on either side."""

import pytest

from harness import TINY_LLAMA, write_json
from servers import serve, through
from tuning_models import BLOOM, GPT2, tuning

SHORT = {"run__tokenizer": "bytes", "run__steps": 2, "loader__micro_batch": 2, "trainer__replicas": 1}


@pytest.mark.parametrize(
    ("config", "precision", "travel", "tolerance"),
    [
        (GPT2, "fp32", "fp32", 1e-4),
        (TINY_LLAMA | {"attention_dropout": 0.1}, "bf16", "bf16", 2e-2),
        pytest.param(BLOOM, "fp16", "fp32", 5e-3, marks=pytest.mark.long),
        pytest.param(TINY_LLAMA | {"model_type": "qwen3", "head_dim": 8}, "bf16", "fp16", 2e-2, marks=pytest.mark.long),
    ],
)
def test_gpu_servers_and_clients_follow_the_cpu(tmp_path, config, precision, travel, tolerance):
    model = write_json(tmp_path / "model/config.json", config)
    keys = {"run__device": "cuda", "server__precision": precision, "server__max_tokens": 32}
    servers = serve(tmp_path, model, "0:1", "1:2", **keys)
    assert servers[0].records("serving")[0]["kernels"] == "cuda"
    local = tuning(tmp_path, model, "deep_prompt", "local", run__device="cpu", **SHORT).run()
    clients = {"cuda": precision, "cpu": "fp16" if precision == "fp16" else "fp32"}
    for device, own in clients.items():
        run = tuning(tmp_path, model, "deep_prompt", device, run__device=device, trainer__precision=own, **SHORT)
        run.run(*through(*servers), f"trainer.remote_dtype={travel}")
        assert (run.records("start")[0]["kernels"] == "cuda") == (device == "cuda")
        for field in ("loss", "grad_norm"):
            assert run.series(field) == pytest.approx(local.series(field), rel=tolerance)
