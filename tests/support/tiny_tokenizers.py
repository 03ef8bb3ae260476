"""Small tokenizers, and the settings that folders keep beside them."""

from harness import write_json

END, PAD = "<|endoftext|>", "<pad>"
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_PATTERN = QWEN_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
HIDDEN = [byte for byte in range(256) if byte not in PRINTABLE]
ALPHABET = [chr(byte if byte in PRINTABLE else 256 + HIDDEN.index(byte)) for byte in range(256)]


def added(content, special=True, **flags):
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"content": content, "special": special, **usual, **flags}


def byte_level(**fields):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True, **fields}


def template(before=None, after=None):
    """A post_processor; each of the two is a token and its id."""
    ends = [[{"SpecialToken": {"id": each[0], "type_id": 0}}] if each else [] for each in (before, after)]
    single = [*ends[0], {"Sequence": {"id": "A", "type_id": 0}}, *ends[1]]
    specials = {name: {"id": name, "ids": [id_], "tokens": [name]} for name, id_ in filter(None, (before, after))}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": specials}


def spec(tokens, merges, specials, model=None, **parts):
    vocabulary = {token: id_ for id_, token in enumerate([*tokens, *map("".join, merges), *specials])}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[token], **added(token)} for token in specials],
        **dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"]),
        **parts,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **(model or {})},
    }


def gpt2_like(specials=(END,), more_merges=(), **parts):
    """Ids below 256 are the bytes. "12" is 256, " a" 257 and " 1" 258, and the special tokens follow."""
    merges = [["1", "2"], ["Ġ", "a"], ["Ġ", "1"], *more_merges]
    return spec(ALPHABET, merges, specials, **{"pre_tokenizer": byte_level(), "decoder": byte_level()} | parts)


def smollm_like():
    steps = [{"type": "Digits", "individual_digits": True}, byte_level()]
    return gpt2_like(pre_tokenizer={"type": "Sequence", "pretokenizers": steps})


def qwen_like(pattern=QWEN_PATTERN, merges=()):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "pretokenizers": [split, byte_level(use_regex=False)]}
    return gpt2_like(more_merges=merges, normalizer={"type": "NFC"}, pre_tokenizer=steps)


def llama_like(scheme=None):
    """With a scheme it has the newer form, a Metaspace."""
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    marks = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    parts = {"pre_tokenizer": marks} if scheme else {"normalizer": {"type": "Sequence", "normalizers": steps}}
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a"]
    model = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    return spec(tokens, [["▁", "a"]], ["<unk>", "<s>", "</s>"], model, post_processor=template(("<s>", 260)), **parts)


def qwen3_5_like():
    """An "a" merges with the first byte of a combining mark, which Qwen2's pattern would keep from it."""
    return qwen_like(QWEN3_5_PATTERN, [["a", "Ì"]])


def gemma_like():
    """Runs of line ends and of marks, and tags, are added tokens that are not special."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "\n", "<b>"]
    parts = {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        "post_processor": template(("<bos>", 264)),
    }
    model = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    made = spec(tokens, [["▁", "▁"], ["▁", "a"]], ["<pad>", "<eos>", "<bos>", "<unk>"], model, **parts)
    made["model"]["vocab"]["<mask>"] = 266
    made["added_tokens"] += [{"id": made["model"]["vocab"][text], **added(text, False)} for text in ("\n", "<b>", "▁▁")]
    return made


def write_tokenizer(folder, tokenizer, **files):
    """Each keyword is the name of a JSON file, without its ending."""
    for name, value in {"tokenizer": tokenizer, **files}.items():
        write_json(folder / f"{name}.json", value)
    return folder
