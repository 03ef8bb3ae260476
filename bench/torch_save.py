"""The peer's checkpoints: prints, as JSON, how long each way of saving a model and its AdamW state holds the caller."""

import json
import shutil
import sys
import time
import warnings
from collections import defaultdict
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
    times = defaultdict(list)
    for _ in range(repeats):
        folder.mkdir()
        start, used = time.perf_counter(), time.process_time()
        torch.save(state, folder / "state.pt")
        times["save"].append(time.perf_counter() - start)
        times["save_processor"].append(time.process_time() - used)
        (folder / "state.pt").unlink()
        start, used = time.perf_counter(), time.process_time()
        written = distributed_checkpoint.async_save(state, checkpoint_id=folder / "async", no_dist=True)
        times["async_save"].append(time.perf_counter() - start)
        written.result()
        times["async_processor"].append(time.process_time() - used)
        shutil.rmtree(folder)
    print(json.dumps(times))


if __name__ == "__main__":
    main()
