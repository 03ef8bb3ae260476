"""`gradpipe tokenize` against the `tokenizers` library."""

import copy
import functools
import json
import random
import subprocess

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from harness import GRADPIPE, PATIENCE_SECONDS, hub_model, shared_file
from tiny_tokenizers import QWEN3_5_PATTERN, added, gemma_like

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace("{1,3}", "")
UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = (
    f"{UPPER}*{LOWER}+{CONTRACTION}|{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = O200K.replace(CONTRACTION, "").replace("{1,3}", "")
BLOOM = " ?[^(\\s|[.,!?…。\uff0c、।\u06d4،])]+"
BEHAVIORS = ["Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"]

FRAGMENTS = [
    *"abest AZ019'\"\\.,!?()[]|<>_-$^\n\r\t\0\x0b\x1c\x7f\x85\xa0\xad²½é▁",
    *"\u017f\u212a\ufb05\u180e\u2003\u2028\u200d\u3000\ufeff\ufffd。\uff0c、…।\u06d4،中文字ー٣Ⅷ\U0001f600\U0010ffff",
    *"\u0301\u0323\u0334\u0344\u0345\u212b\u0958\u0b47\u0b3e\u1100\u1161\u11a7\u11a8가\u07fd\u1df8\U00011935\U00011930",
    *["'s", "'T", "'re", "'VE", "'ll", "'Ll", "'d", "'m", "  ", "    ", "\r\n", "\n\n", " \n", "12345", "007"],
    *["/", "\n/", "HTTP", "\u01c5", "\u02b0"],
    *[
        " the",
        " quick",
        "Hello",
        "ing",
        " Việt",
        "привет",
        "<s>",
        "</s>",
        "<unk>",
        "<|endoftext|>",
        "<0x0A>",
        ">>TITLE<<",
    ],
]


def random_texts(seed, count, fragments=FRAGMENTS):
    chance = random.Random(seed)
    return ["".join(chance.choices(fragments, k=chance.randrange(24))) for _ in range(count)]


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def byte_level(prefix=False, regex=False):
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": regex}


def metaspace(scheme, splits):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


@functools.cache
def trained(as_bytes):
    """A small BPE learnt from unsplit text: its merges cross every border, so a misplaced border changes the ids."""
    reference = Tokenizer(models.BPE())
    texts, alphabet = random_texts("training", 4000), []
    if as_bytes:
        reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        reference.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        texts = [text.replace(" ", "▁").translate(dict.fromkeys(map(ord, "\0\n文é\U0001f600"))) for text in texts]
    reference.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=4000, initial_alphabet=alphabet, show_progress=False)
    )
    return json.loads(reference.to_str())


def variant(as_bytes=True, more=(), model=None, **parts):
    spec = copy.deepcopy(trained(as_bytes)) | parts
    spec["model"] |= model or {}
    for token in more:
        spec["model"]["vocab"].setdefault(token, len(spec["model"]["vocab"]))
    return spec


def shared_spec(name):
    return json.loads(shared_file(f"tokenizers/{name}/tokenizer.json").read_bytes())


def gemma_spec():
    """Llama 2's vocabulary in Gemma's pipeline, with as many added tokens as Gemma 3 has."""
    spec = shared_spec("llama2") | {part: gemma_like()[part] for part in ("normalizer", "pre_tokenizer")}
    contents = [*("\n" * count for count in range(1, 32)), *("▁" * count for count in range(2, 32))]
    contents += [f"<unused{number}>" for number in range(6000)]
    spec["added_tokens"] += [{"id": 0, **added(content, special=False)} for content in contents]
    return spec


FAMILIES = {
    **{name: functools.partial(shared_spec, name) for name in ["gpt2", "llama2", "mistral", "gpt-neox", "falcon"]},
    "smollm2": lambda: json.loads((hub_model("HuggingFaceTB/SmolLM2-135M") / "tokenizer.json").read_bytes()),
    "llama3": lambda: variant(
        pre_tokenizer=sequence(split(LLAMA3), byte_level()), model={"ignore_merges": True}, more=["Ġquicking", "123"]
    ),
    "qwen": lambda: variant(normalizer={"type": "NFC"}, pre_tokenizer=sequence(split(QWEN), byte_level())),
    "qwen3.5": lambda: variant(
        normalizer={"type": "NFC"}, pre_tokenizer=sequence(split(QWEN3_5_PATTERN), byte_level())
    ),
    "o200k": lambda: variant(pre_tokenizer=sequence(split(O200K), byte_level()), model={"ignore_merges": True}),
    "tekken": lambda: variant(pre_tokenizer=sequence(split(TEKKEN), byte_level())),
    "gemma": gemma_spec,
    "bloom": lambda: variant(pre_tokenizer=sequence(split(BLOOM), byte_level())),
    "metaspace": lambda: shared_spec("llama2") | {"normalizer": None, "pre_tokenizer": metaspace("first", False)},
}


@pytest.fixture
def compare(tmp_path):
    def run(spec, texts):
        path = tmp_path / "tokenizer.json"
        path.write_text(json.dumps(spec))
        lines = "".join(json.dumps(text) + "\n" for text in texts).encode()
        done = subprocess.run(
            [GRADPIPE, "tokenize", path], input=lines, capture_output=True, timeout=PATIENCE_SECONDS, check=False
        )
        assert done.returncode == 0, done.stderr
        expected = Tokenizer.from_file(str(path)).encode_batch_fast(texts, add_special_tokens=False)
        for text, line, wanted in zip(texts, done.stdout.splitlines(), expected, strict=True):
            if json.loads(line) != wanted.ids:
                pytest.fail(f"{text[:200]!a} gave {line[:300].decode()}, not {wanted.ids[:60]}")

    return run


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.one_in(3)
def test_prose_odd_text_and_every_vocabulary_entry(compare, family):
    spec = FAMILIES[family]()
    reference = Tokenizer.from_str(json.dumps(spec))
    entries = reference.decode_batch([[id_] for id_ in range(reference.get_vocab_size())], skip_special_tokens=False)
    prose = shared_file("text/wikitext2-valid.txt").read_text(encoding="utf-8")[:100_000]
    compare(spec, [prose, *random_texts(family, 4000), *entries])


@pytest.mark.parametrize(
    "family", ["gpt2", "llama2", "gpt-neox", "llama3", pytest.param("o200k", marks=pytest.mark.long)]
)
@pytest.mark.one_in(4)
def test_long_runs(compare, family):
    compare(FAMILIES[family](), ["A" * 2**20, " " * 2**20, "\n" * 2**20, "中" * (2**20 // 3)])


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": sequence(split(LLAMA3), byte_level())},
        {"pre_tokenizer": sequence({"type": "Punctuation", "behavior": "Isolated"}, byte_level())},
        {"pre_tokenizer": sequence({"type": "Digits", "individual_digits": True}, byte_level())},
        {"normalizer": {"type": "NFC"}},
    ],
    ids=["regex", "punctuation", "digits", "nfc"],
)
@pytest.mark.one_in(2)
def test_every_character(compare, parts):
    """Each follows an "a" that merges with any byte, unless a border falls between them."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    spec = variant(
        more=["a" + byte for byte in alphabet], model={"merges": [["a", byte] for byte in alphabet]}, **parts
    )
    codes = [*range(0xD800), *range(0xE000, 0x20000), *range(0x2A600, 0x32400), *range(0xE0000, 0xE0200)]
    shape = "a\u0345{}\u0334" if "normalizer" in parts else "a{0}{0}!"
    compare(spec, ["".join(shape.format(chr(code)) for code in codes[at : at + 16]) for at in range(0, len(codes), 16)])


@pytest.mark.long
@pytest.mark.parametrize("pattern", [O200K, QWEN3_5_PATTERN], ids=["o200k", "qwen3.5"])
def test_the_case_of_every_character(compare, pattern):
    """An "a" or a "!" merges with any byte after it, and an "A" with any before it, except across a border."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    merges = [[first, byte] for first in "a!" for byte in alphabet] + [
        [byte, "A"] for byte in alphabet if byte not in "a!"
    ]
    spec = variant(
        more=map("".join, merges), model={"merges": merges}, pre_tokenizer=sequence(split(pattern), byte_level())
    )
    codes = [*range(0xD800), *range(0xE000, 0x20000), *range(0x2A600, 0x32400), *range(0xE0000, 0xE0200)]
    texts = [f"a{chr(code)}1{chr(code)}Ab1!!!{chr(code)}1" for code in codes]
    compare(spec, ["".join(texts[at : at + 16]) for at in range(0, len(texts), 16)])


def test_nfc_of_random_marks(compare):
    blocks = [(0x41, 0x7B), (0x300, 0x3D0), (0x900, 0xE00), (0xF40, 0xF90), (0x1100, 0x1200), (0x1E00, 0x2000)]
    characters = [chr(code) for first, end in blocks for code in range(first, end)] + list("\u0301\u0308\u0323가") * 99
    compare(
        variant(normalizer={"type": "NFC"}), [*random_texts("nfc", 10_000, characters), "a" + "\u0301\u0323" * 50_000]
    )


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.one_in(3)
def test_split_behaviors(compare, behavior, invert):
    sought = [("Regex", p) for p in [r"\d|\s+", r"[ab]*", r"(?=e)|$", f"(?:{QWEN})", QWEN, BLOOM]]
    for kind, pattern in [*sought, ("String", " "), ("String", "\r\n"), ("String", "<|")]:
        spec = variant(pre_tokenizer=sequence(split(pattern, behavior, invert, kind), byte_level()))
        compare(spec, random_texts(pattern, 300))


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_metaspace(compare, scheme, splits):
    compare(variant(as_bytes=False, pre_tokenizer=metaspace(scheme, splits)), random_texts(scheme, 2000))


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("bytes_known", [0, 0xC4, 0x100])
def test_unknown_characters(compare, bytes_known, fuse):
    model = {"unk_token": "[?]", "fuse_unk": fuse, "byte_fallback": bytes_known > 0}
    more = ["[?]", *(f"<0x{byte:02X}>" for byte in range(bytes_known))]
    compare(variant(as_bytes=False, more=more, model=model), random_texts("unknown", 2000, [*"ab\0\n文é\U0001f600 ▁"]))


@pytest.mark.parametrize("seed", range(24))
def test_added_token_rules(compare, seed):
    chance = random.Random(seed)
    prepend = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    spec = [
        lambda: variant(normalizer={"type": "NFC"}, pre_tokenizer=byte_level(prefix=True, regex=True)),
        lambda: variant(as_bytes=False, normalizer={"type": "Sequence", "normalizers": prepend}),
        lambda: variant(as_bytes=False, pre_tokenizer=metaspace("first", False)),
    ][seed % 3]()
    contents = chance.sample(["<s>", "<s><s>", "<s", "s>", "ab", "b a", "e\u0301", "  ", "\n", "中", "the", "a"], k=6)
    spec["added_tokens"] = []
    for content in [*contents, contents[0]]:
        flags = {flag: chance.random() < 0.4 for flag in ["single_word", "lstrip", "rstrip", "normalized", "special"]}
        # The reference panics on white space that lstrip finds inside what rstrip took.
        flags["lstrip"] &= not content.isspace()
        spec["added_tokens"].append({"id": 0, "content": content, **flags})
    compare(spec, random_texts(seed, 1000, FRAGMENTS + [*contents, " "] * 20))
