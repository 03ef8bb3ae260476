"""llama.cpp, as `make build/llama.cpp` installs it.

Its library is called in a process of its own, which is this file: it aborts on a bad model, and has its own OpenMP."""

import array
import ctypes
import json
import re
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).resolve().parents[2] / "build/llama.cpp"


def require():
    import pytest

    if not (HOME / "lib/libllama.so").exists():
        pytest.skip("llama.cpp is not here: make build/llama.cpp")


def program(name, *arguments, **options):
    require()
    done = subprocess.run(
        [HOME / "bin" / name, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=900, **options
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def ask(model, texts=(), ids=(), context=256):
    """What llama.cpp makes of a file: the `ids` of each text with its special tokens read, their `pieces` joined again,
    the ids at which it `stops`, and the `logits` after each of `ids`, end to end."""
    require()
    request = json.dumps({"model": str(model), "texts": texts, "ids": ids, "context": context})
    done = subprocess.run([sys.executable, "-S", __file__], input=request.encode(), capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    line, _, logits = done.stdout.partition(b"\n")
    return json.loads(line) | {"logits": array.array("f", logits)}


def perplexity(model, text, context):
    done = program("llama-perplexity", "-m", model, "-f", text, "-c", context, "-b", context, "-t", 1, "--no-warmup")
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


class Settings(ctypes.Structure):
    """Room for either struct of settings. Only the context's first field, its size, is touched."""

    _fields_ = [("first", ctypes.c_uint32), ("rest", ctypes.c_uint64 * 63)]


class Batch(ctypes.Structure):
    _fields_ = [("count", ctypes.c_int32), ("ids", ctypes.c_void_p), ("unset", ctypes.c_void_p * 4)]
    _fields_ += [("wanted", ctypes.c_void_p)]


def serve(request):
    library = ctypes.CDLL(str(HOME / "lib/libllama.so"))

    def call(name, *arguments, gives=ctypes.c_int):
        function = getattr(library, f"llama_{name}")
        function.restype = gives
        result = function(*arguments)
        if gives is ctypes.c_void_p and not result:
            sys.exit(f"llama_{name} failed")
        return ctypes.c_void_p(result) if gives is ctypes.c_void_p else result

    def tokenize(text):
        room = (ctypes.c_int32 * (len(text) + 8))()
        return room[: call("tokenize", words, text, len(text), room, len(room), True, True)]

    def piece(id_):
        room = ctypes.create_string_buffer(1024)
        size = call("token_to_piece", words, id_, room, len(room), 0, True)
        return room.raw[:size]

    call("backend_init")
    settings = call("model_default_params", gives=Settings)
    model = call("model_load_from_file", request["model"].encode(), settings, gives=ctypes.c_void_p)
    words = call("model_get_vocab", model, gives=ctypes.c_void_p)
    size, ids = call("vocab_n_tokens", words), request["ids"]
    answer = {
        "ids": [tokenize(text.encode()) for text in request["texts"]],
        "context": call("model_n_ctx_train", model),
    }
    answer["pieces"] = [b"".join(map(piece, each)).decode(errors="replace") for each in answer["ids"]]
    answer["stops"] = [id_ for id_ in range(size) if call("vocab_is_eog", words, id_, gives=ctypes.c_bool)]
    print(json.dumps(answer), flush=True)
    if ids:
        settings = call("context_default_params", gives=Settings)
        settings.first = request["context"]
        context = call("init_from_model", model, settings, gives=ctypes.c_void_p)
        call("set_n_threads", context, 1, 1)
        tokens, wanted = (ctypes.c_int32 * len(ids))(*ids), bytes([1] * len(ids))
        batch = Batch(len(ids), ctypes.addressof(tokens), wanted=ctypes.cast(wanted, ctypes.c_void_p))
        assert call("decode", context, batch) == 0
        logits = call("get_logits", context, gives=ctypes.c_void_p)
        sys.stdout.buffer.write(ctypes.string_at(logits, 4 * size * len(ids)))


if __name__ == "__main__":
    serve(json.load(sys.stdin))
