"""English text through GPT-2's tokenizer on one thread, against `tokenizers`. Run alone, it is that peer."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "shared/data"
TOKENIZER, TEXTS, TURNS = DATA / "tokenizers/gpt2/tokenizer.json", sorted(DATA.glob("text/*.txt")), 5


def encode_once(tokenizer_file: str, text_file: str) -> None:
    """By its fastest call, which works out no offsets."""
    from tokenizers import Tokenizer

    tokenizer, lines = Tokenizer.from_file(tokenizer_file), Path(text_file).read_bytes().split(b"\n")[:-1]
    texts = [f"{line.decode()}\n" for line in lines]
    start = time.perf_counter()
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    print(time.perf_counter() - start, sum(map(len, encodings)), sum(sum(each.ids) for each in encodings))


def race(build: Path, scratch: Path) -> None:
    """Each turn is a new process, so no cache has seen the text."""
    if not TEXTS or not TOKENIZER.exists():
        print(f"\ntokenizing: skipped, since {DATA} is not here")
        return
    text = scratch / "english.txt"
    size = text.write_bytes(b"".join(each.read_bytes() for each in TEXTS))
    commands = {"gradpipe": [str(build / "bench/tokenizer")], "tokenizers": [sys.executable, __file__]}
    environment = {**os.environ, "TOKENIZERS_PARALLELISM": "false"}
    times: dict[str, list[float]] = {name: [] for name in commands}
    answers = set()
    for name, command in [*commands.items()] * TURNS:
        seconds, *answer = subprocess.check_output([*command, str(TOKENIZER), str(text)], env=environment).split()
        times[name].append(float(seconds))
        answers.add(tuple(answer))
    if len(answers) > 1:
        sys.exit("gradpipe and tokenizers gave different ids")
    ours, peer = (size / 1e6 / statistics.median(each) for each in times.values())
    print(f"\ntokenizing {size / 1e6:.1f} MB: {ours:.1f} MB/s, {ours / peer:.1f} times the {peer:.2f} of tokenizers")


if __name__ == "__main__":
    encode_once(*sys.argv[1:])
