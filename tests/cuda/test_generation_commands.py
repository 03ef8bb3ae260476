"""Samples during training, and scores, on the CUDA back end."""

import os

from harness import Run, write_records
from tuning_models import answer

FP32 = ["run.device=cuda", "trainer.replicas=1", "trainer.precision=fp32"]


def test_samples_between_graphs_change_no_bit_and_are_scored_as_on_the_cpu(tmp_path):
    settings = {"loader__data": "synthetic", "loader__pack": False, "loader__seq_len": 8, "loader__batch": 1}
    sampling = {"trainer__sample_prompts": "ab | c", "trainer__sample_tokens": 3, "trainer__eval_every": 2}
    sampled = Run(tmp_path, "sampled", run__steps=3, **settings | sampling).run(*FP32)
    assert sampled.weights_hash() == Run(tmp_path, run__steps=3, **settings).run(*FP32).weights_hash()
    if "graphs" not in os.environ.get("GRADPIPE_CUDA_OFF", ""):
        assert sampled.series("kernel_calls")[2]["pass"] == {"graph": 1}  # recorded before the samples of step 2
    greedy = ["--tokens=3", "--temperature=0", "--device=cpu"]
    texts = [answer("generate", sampled.folder, "--prompt", prompt, *greedy)["text"] for prompt in ("ab", "c")]
    assert [record["answer"] for record in sampled.records("sample")[-2:]] == texts
    rows = write_records(tmp_path / "rows.jsonl", [{"prompt": "ab"}, {"prompt": "c"}])
    scoring = ["eval", sampled.folder, f"loader.valid={rows}", "--tokens=3", "--program=cksum | cut -d' ' -f1"]
    assert answer(*scoring, *FP32) == answer(*scoring, "run.device=cpu")
