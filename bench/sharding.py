"""What each layout takes of memory: planned, recorded, and by the operating system. docs/sharding.md has the method."""

import argparse
import json
import socket
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from contestant import Contestant, family

PARAMETERS = 134_105_856
WORK = ["speedtest-llama", "run.model=share:models/llama-134m/config.json", "run.device=cpu", "run.steps=1000"]
WORK += ["loader.seq_len=128", "loader.batch=4", "loader.micro_batch=1", "trainer.threads=1"]
LAYOUTS = [
    (1, "replicas=4 zero=0"),
    (1, "replicas=4 zero=1"),
    (1, "replicas=4 zero=2"),
    (1, "replicas=4 zero=3"),
    (1, "replicas=4 zero=3 recompute=true"),
    (1, "tensor_parallel=4 zero=0"),
    (2, "replicas=2 zero=3 recompute=true"),
    (2, "replicas=2 zero=3 recompute=true run.shard_across_hosts=true"),
    (1, f"zero=0 offload=all device_memory={16 * PARAMETERS // 4}"),
]


def is_trainer(pid: int) -> bool:
    return Path(f"/proc/{pid}/cmdline").read_text().partition("\0")[0].endswith("gradpipe-trainer")


def measure(gradpipe: str, folder: Path, hosts: int, layout: str) -> tuple[int, int, float]:
    """For one trainer: the plan, the records' peak, and the mean of the trainers' highest summed PSS."""
    keys = [*WORK, f"run.dir={folder / 'run'}", f"run.hosts={hosts}"]
    keys += [key if key.startswith("run.") else f"trainer.{key}" for key in layout.split()]
    planned = json.loads(subprocess.check_output([gradpipe, "check", *keys, "--json"]))["device_bytes"]
    subprocess.run([gradpipe, "keygen", folder / "key"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        keys += [f"run.key={folder / 'key'}", f"run.leader=tcp://127.0.0.1:{probe.getsockname()[1]}"]
    commands = [[gradpipe, "run", *keys, f"run.host_rank={rank}"] for rank in range(hosts)]
    with ExitStack() as stack:
        runs = [
            stack.enter_context(closing(Contestant(layout, each, {}, folder / "run/metrics.jsonl")))
            for each in commands
        ]
        runs[0].warm_up(1)
        trainers = [pid for run in runs for pid in family(run.process.pid) if is_trainer(pid)]
        runs[0].measure_memory(trainers)
        return planned, max(each["device_bytes"] for each in runs[0].records()), runs[0].peak_bytes / len(trainers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", default="build")
    parser.add_argument("--only", type=int, nargs="+", default=range(len(LAYOUTS)), help="rows, from 0")
    arguments = parser.parse_args()
    print(f"{'hosts':<6}{'MB a trainer':<62}{'planned':>9}{'recorded':>9}{'PSS':>9}")
    for hosts, layout in (LAYOUTS[row] for row in arguments.only):
        with tempfile.TemporaryDirectory() as folder:
            sizes = measure(f"{arguments.build}/bin/gradpipe", Path(folder), hosts, layout)
        print(f"{hosts:<6}{layout:<62}" + "".join(f"{size / 1e6:>9,.0f}" for size in sizes), flush=True)


if __name__ == "__main__":
    main()
