"""`gradpipe tokenize`: recorded ids of real tokenizers, the line protocol, and refusals."""

import json
import subprocess

import pytest

from harness import GRADPIPE, PATIENCE_SECONDS, shared_file

SMALL = {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}}


def tokenize(source, lines):
    return subprocess.run(
        [GRADPIPE, "tokenize", source], input=lines, capture_output=True, timeout=PATIENCE_SECONDS, check=False
    )


def encode(source, texts):
    done = tokenize(source, "".join(json.dumps(text) + "\n" for text in texts).encode())
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_refused(done, *words):
    assert done.returncode == 2
    (line,) = done.stderr.decode().splitlines()
    assert line.startswith("gradpipe tokenize: ")
    for word in words:
        assert word in line


def with_model(**fields):
    return {"model": SMALL["model"] | fields}


@pytest.mark.parametrize(
    ("name", "vectors"), [("gpt2", "gpt-2"), ("llama2", "llama-spm"), ("gpt-neox", "mpt"), ("falcon", "falcon")]
)
def test_recorded_ids(name, vectors):
    cases = shared_file(f"tokenizers/vectors/ggml-vocab-{vectors}.gguf.inp").read_bytes().decode()
    lines = shared_file(f"tokenizers/vectors/ggml-vocab-{vectors}.gguf.out").read_text().splitlines()
    texts = cases.split("\n__ggml_vocab_test__\n")[:-1]
    assert len(texts) == 46
    expected = [[int(word) for word in line.split()] for line in lines]
    assert encode(shared_file(f"tokenizers/{name}/tokenizer.json"), texts) == expected


def test_mistral_by_its_folder():
    folder = shared_file("tokenizers/mistral/tokenizer.json").parent
    assert encode(folder, ["Hello world", "<s>Hello\n"]) == [[22557, 1526], [1, 22557, 13]]


def test_bytes():
    texts = ["", "a\0é", "<|endoftext|>", "\U0001f600"]
    assert encode("bytes", texts) == [list(text.encode()) for text in texts]


def test_lines_as_editors_save_them():
    done = tokenize("bytes", b'\xef\xbb\xbf"a"\r\n\r\n  \n "b" \n"c"')
    assert (done.returncode, done.stdout) == (0, b"[97]\n[98]\n[99]\n")


def test_each_line_is_answered_at_once():
    with subprocess.Popen([GRADPIPE, "tokenize", "bytes"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b'"a"\n')
        process.stdin.flush()
        assert process.stdout.readline() == b"[97]\n"
    assert process.returncode == 0


@pytest.mark.parametrize(
    "line", [b"plain", b"7", b'{"text": "a"}', b'"open', b'"\xff"', b'"\\ud800"', b'"a" "b"', b"\0"]
)
def test_bad_line(line):
    done = tokenize("bytes", b'"a"\n\n' + line + b'\n"b"\n')
    assert_refused(done, "line 3")
    assert done.stdout == b"[97]\n"


def test_arguments(tmp_path):
    done = tokenize("--help", b"")
    assert done.returncode == 0
    assert b"gradpipe tokenize TOKENIZER" in done.stdout
    assert_refused(subprocess.run([GRADPIPE, "tokenize"], input=b"", capture_output=True, check=False), "--help")
    assert_refused(tokenize(tmp_path, b""), str(tmp_path / "tokenizer.json"))


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}}, "normalizer": {"type": "Nmt"}}, "WordLevel"),
        (with_model(type="WordPiece"), "WordPiece"),
        (with_model(dropout=0.1), "dropout"),
        (with_model(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (with_model(merges=["a b", 7]), "merge 2"),
        (with_model(merges=[["a", "b", "a"]]), "merge 1"),
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Nmt"}]}}, "Nmt"),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "UnicodeScripts"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ({"decoder": {"type": "CTC"}}, "CTC"),
    ],
)
def test_unsupported_part(tmp_path, change, word):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(SMALL | change))
    assert_refused(tokenize(path, b'"ab"\n'), str(path), word)


def test_file_cut_short(tmp_path):
    path = tmp_path / "tokenizer.json"
    path.write_bytes(shared_file("tokenizers/gpt2/tokenizer.json").read_bytes()[:500_000])
    assert_refused(tokenize(path, b""), str(path))
