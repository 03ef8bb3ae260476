"""Races this build against another on the training works of `make bench`, to show what a change has cost or gained."""

import argparse
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import images
from contestant import Contestant
from run import WORKS, endless_run, start_gradpipe, take_turns

NAMES = [*WORKS, "resnet-50"]


def start(name: str, build: Path, scratch: Path) -> Contestant:
    if name in WORKS:
        return start_gradpipe(build, scratch, *endless_run(WORKS[name]))
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = images.gradpipe_command(build, folder, "resnet50", *images.ENDLESS_RUN)
    return Contestant("gradpipe", command, {"TMPDIR": str(scratch)}, folder / "metrics.jsonl")


def race(name: str, builds: list[Path], turns: int, scratch: Path) -> None:
    with ExitStack() as stack:
        contestants = []
        for build in builds:
            contestants.append(stack.enter_context(closing(start(name, build, scratch))))
            contestants[-1].warm_up(1)
        take_turns(contestants, turns)
        seconds = [each.step_seconds() for each in contestants]
        for each in contestants:
            each.measure_memory()
            each.take_turn(0)  # it stays, frozen, so that both share the libraries' pages alike
    before, after = contestants
    speed, memory = seconds[0] / seconds[1], after.peak_bytes / before.peak_bytes
    print(f"{name:<14}{speed:.3f} times as fast, in {memory:.3f} of the memory", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path, help="the other build's folder")
    parser.add_argument("after", type=Path)
    parser.add_argument("--only", choices=NAMES, nargs="+", default=NAMES)
    parser.add_argument("--turns", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        for name in arguments.only:
            race(name, [arguments.before.resolve(), arguments.after.resolve()], arguments.turns, Path(scratch))


if __name__ == "__main__":
    main()
