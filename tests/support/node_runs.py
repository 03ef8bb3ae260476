"""For the tests in tests/node: a Llama and rows that are large enough on a GPU to take the paths of a real run."""

import os
import random

from kernel_calls import describe_calls, sum_calls

ON_GPU = "GRADPIPE_TEST_GPU" in os.environ
LONGEST = 2048 if ON_GPU else 80


def llama(head_width):
    """With grouped heads, a vocabulary that needs padding, and weights under which attention is far from uniform."""
    width, heads, mlp, layers, vocabulary = (512, 8, 1408, 2, 4099) if ON_GPU else (64, 2, 96, 1, 101)
    return {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(heads // 4, 1),
        "head_dim": head_width,
        "max_position_embeddings": LONGEST,
        "initializer_range": width**-0.5,
        "tie_word_embeddings": False,
    }


def step_rows(kind, steps, vocabulary):
    """Each step's records. Ragged steps are like chats: short ones with a prompt, around one that is long. Every other
    step's long one has the greatest length."""
    draw = random.Random(kind)

    def record(length, prompt):
        ids = [int(draw.random() ** 3 * vocabulary) for _ in range(length)]
        return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}

    def ragged(step):
        lengths = [draw.randrange(2, LONGEST // 5) for _ in range(7 if ON_GPU else 2)]
        lengths.insert(step % len(lengths), draw.randrange(LONGEST // 2, LONGEST) if step % 2 else LONGEST)
        return [record(length, draw.randrange(length // 2)) for length in lengths]

    def equal(_):
        return [record(LONGEST // 2, 0) for _ in range(4 if ON_GPU else 2)]

    return list(map({"equal": equal, "ragged": ragged}[kind], range(steps)))


def calls_by_path(run):
    return describe_calls(sum_calls(run.series("kernel_calls")))


def assert_libraries_served(run):
    causes = [each["message"] for each in run.records("warning")]
    assert "fallback" not in calls_by_path(run), f"no library served some of: {calls_by_path(run)}; {causes}"
