"""What gpu-check runs must start on a GPU node, where nothing can be installed."""

import ast
import sys

import pytest

from harness import ROOT

ON_A_NODE = {"torch", "transformers", "peft", "pytest", "xdist", "psutil", "msgpack"}
THEIR_NEEDS = {"huggingface_hub", "numpy", "safetensors", "tokenizers"}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def packages_needed(paths, helpers):
    """Each package outside the standard library that the files import, also through modules in the folder `helpers`,
    with a file that imports it. `pytest.importorskip` does not count."""
    paths, needed = list(paths), {}
    assert paths
    for path in paths:
        for name in imported_names(path):
            helper = helpers / f"{name}.py"
            if helper.exists():
                paths += [helper] * (helper not in paths)
            elif name not in sys.stdlib_module_names:
                needed[name] = path.name
    return needed


@pytest.mark.parametrize(
    ("pattern", "helpers", "allowed"),
    [
        ("tests/conftest.py", "tests/support", ON_A_NODE | THEIR_NEEDS),
        ("tests/cuda/*.py", "tests/support", ON_A_NODE | THEIR_NEEDS),
        ("tests/node/*.py", "tests/support", ON_A_NODE | THEIR_NEEDS | {"kernel_calls"}),
        ("bench/torch_train.py", "bench", ON_A_NODE | THEIR_NEEDS),
        ("scripts/gpu_check/*.py", "scripts", set()),
        ("bench/gpu.py", "bench", {"huggingface_hub"}),
    ],
)
def test_nothing_else_is_imported(pattern, helpers, allowed):
    needed = packages_needed(ROOT.glob(pattern), ROOT / helpers)
    assert not {name: file for name, file in needed.items() if name not in allowed}


def test_an_import_is_found_behind_a_helper():
    assert (
        packages_needed([ROOT / "tests/pipeline/remote/test_server.py"], ROOT / "tests/support")["zmq"] == "callers.py"
    )
