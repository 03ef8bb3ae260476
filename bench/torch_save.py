"""The peer's checkpoints: prints, as JSON, how long each way of saving a model and its AdamW state holds the caller."""

import json
import shutil
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as distributed_checkpoint
from transformers import AutoConfig, AutoModelForCausalLM


def main() -> None:
    config, folder, repeats = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    warnings.simplefilter("ignore")  # that there is one process
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    state = {"model": dict(model.named_parameters()), "optimizer": optimizer.state_dict()}
    plain, background, processor = [], [], []
    for _ in range(repeats):
        folder.mkdir()
        start = time.perf_counter()
        torch.save(state, folder / "state.pt")
        plain.append(time.perf_counter() - start)
        (folder / "state.pt").unlink()
        start, used = time.perf_counter(), time.process_time()
        written = distributed_checkpoint.async_save(state, checkpoint_id=folder / "async", no_dist=True)
        background.append(time.perf_counter() - start)
        written.result()
        processor.append(time.process_time() - used)
        shutil.rmtree(folder)
    figures = {"save": plain, "async_save": background, "async_processor": processor}
    print(json.dumps({name: statistics.median(times) for name, times in figures.items()}))


if __name__ == "__main__":
    main()
