"""Much text, and a model so small that only the pipeline around it takes time."""

import json
import random
from pathlib import Path

STORIES = Path(__file__).resolve().parents[1] / "share/text/stories.txt"


def write_text(path: Path, size: int) -> None:
    """JSON lines of 20 to 400 words."""
    words, draw = STORIES.read_text().split(), random.Random(0)
    phrases = [json.dumps(" ".join(draw.choices(words, k=20)))[1:-1] for _ in range(100_000)]
    with open(path, "w") as corpus:
        while size > 0:
            size -= corpus.write(f'{{"text": "{" ".join(draw.choices(phrases, k=draw.randint(1, 20)))}"}}\n')


def speck(scratch: Path, tokenizer: Path | str = "bytes", vocabulary: int = 257) -> list[str]:
    """Overrides for the manifest `pretrain`."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    (scratch / "speck.json").write_text(json.dumps({"model_type": "llama", "vocab_size": vocabulary, **sizes}))
    return [
        f"run.model={scratch}/speck.json",
        f"run.tokenizer={tokenizer}",
        "run.device=cpu",
        "loader.split=",
        "trainer.eval_every=",
    ]
