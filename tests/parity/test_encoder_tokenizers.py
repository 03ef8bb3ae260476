"""WordPiece, Unigram and the encoders' tokenizer classes, against `tokenizers` and AutoTokenizer."""

import functools
import json
import random
import shutil

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoTokenizer

from downloads import download
from family_case import ENCODER_CASES
from harness import TINY_LLAMA, Run, gradpipe, shared_file, write_json, write_records
from tiny_tokenizers import added

FRAGMENTS = [
    *"abest  AZ019'\".,!?()#_-$\n\r\t\0\x0b\x1c\x7f\x85\xa0\xad²½ªéÉİΣß▁",
    *"\u017f\u212a\ufb05\u2003\u2028\u200d\u3000\ufeff\ufffd\uff21\uff76\uff9e。中文\uf900٣Ⅷ\ufdfa\U0001f600\U0001f1e9",
    *"\u0301\u0323\u0334\u0344\u0345\u0600\u212b\u0958\u094d\u0b47\u0b3e\u1100\u1161\u11a8가\u07fd\u1df8\U00011938",
    *["\r\n", "##", " the", "Hello", "ing", " Việt", "привет", "aaa", "...", "[CLS]", "[MASK]", "[sep]", "[UNK]"],
    *["<s>", "</s>", "<unk>", " <mask>", "<new>", "<NEW>"],
]
EVERY_CHARACTER = [chr(code) for code in (*range(0xD800), *range(0xE000, 0x110000))]
BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def random_texts(seed, count):
    chance = random.Random(seed)
    return ["".join(chance.choices(FRAGMENTS, k=chance.randrange(24))) for _ in range(count)]


def each_character_in(shape):
    return ["".join(map(shape.format, EVERY_CHARACTER[at : at + 64])) for at in range(0, len(EVERY_CHARACTER), 64)]


def ours(source, inputs, *options):
    lines = "".join(json.dumps(each) + "\n" for each in inputs)
    return [json.loads(line) for line in gradpipe("tokenize", source, *options, input=lines).stdout.splitlines()]


def assert_same(inputs, got, wanted):
    for each, mine, theirs in zip(inputs, got, wanted, strict=True):
        if mine != theirs:
            pytest.fail(f"{each!a:.600} gave {mine!s:.600}, not {theirs!s:.600}")


def assert_as_tokenizers(path, texts):
    wanted = Tokenizer.from_file(str(path)).encode_batch_fast(texts, add_special_tokens=False)
    assert_same(texts, ours(path, texts), [each.ids for each in wanted])


def assert_as_transformers(folder, texts, reference=None):
    """The texts, and the first of them also as a classifier's rows, alone and in pairs."""
    reference = reference or AutoTokenizer.from_pretrained(folder)
    assert_same(texts, ours(folder, texts), reference(texts, add_special_tokens=False).input_ids)
    for inputs, length in [(texts[:100], 9), (list(zip(texts[:200], texts[1:201], strict=False)), 21)]:
        rows = reference(inputs, truncation=True, max_length=length)
        types = rows.get("token_type_ids") or [[0] * len(ids) for ids in rows.input_ids]
        wanted = [{"input_ids": ids, "token_type_ids": kinds} for ids, kinds in zip(rows.input_ids, types, strict=True)]
        assert_same(inputs, ours(folder, inputs, "--classify", length), wanted)


@functools.cache
def pieces():
    """Most characters, and stretches that cross every kind of border."""
    text = "".join(random_texts("pieces", 60)).replace("\0", "")
    text += text.lower() + text.replace(" ", "▁")
    found = {text[at : at + size] for at in range(0, len(text), 3) for size in (1, 2, 3)}
    return sorted(piece for piece in found if "文" not in piece and "Z" not in piece)


def wordpiece(prefix="##", **options):
    tokens = dict.fromkeys([*BERT_TOKENS, *pieces(), *(prefix + piece for piece in pieces())])
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    return Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]", continuing_subword_prefix=prefix, **options))


def unigram(more=(), byte_fallback=False):
    """Its few different scores make many ties, and one token is repeated."""
    chance = random.Random(0)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *pieces(), *more, "a", "<mask>"]
    return Tokenizer(models.Unigram([(token, -chance.randrange(1, 9) / 2) for token in tokens], 3, byte_fallback))


def spelling():
    """Its ids are the bytes of each word, and the first byte of a word has an id of its own."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id_ for id_, token in enumerate([*alphabet, *("##" + each for each in alphabet)])}
    return Tokenizer(models.WordPiece(vocabulary, unk_token="!", max_input_chars_per_word=10**6))


def saved(tmp_path, tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tmp_path.mkdir(exist_ok=True)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


NORMALIZERS = {
    "bert": normalizers.BertNormalizer(),
    "bert-cased": normalizers.BertNormalizer(lowercase=False),
    "bert-accents": normalizers.BertNormalizer(False, False, strip_accents=True, lowercase=False),
    "lowercase": normalizers.Lowercase(),
    "nfd": normalizers.NFD(),
    "nfkc": normalizers.NFKC(),
    "nfkd": normalizers.NFKD(),
    "strip-accents": normalizers.StripAccents(),
    "strip-left": normalizers.Strip(right=False),
    "strip-and-prepend": normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("▁")]),
}
SPLITS = {
    "bert-split": pre_tokenizers.BertPreTokenizer(),
    "whitespace": pre_tokenizers.Whitespace(),
    "whitespace-split": pre_tokenizers.WhitespaceSplit(),
}


def spelt_part(tmp_path, name):
    steps = [*([SPLITS[name]] if name in SPLITS else []), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return saved(tmp_path, spelling(), normalizer=NORMALIZERS.get(name), pre_tokenizer=pre_tokenizers.Sequence(steps))


@pytest.mark.parametrize("name", [*NORMALIZERS, *SPLITS])
def test_a_part_on_odd_text(tmp_path, name):
    assert_as_tokenizers(spelt_part(tmp_path, name), random_texts(name, 300))


@pytest.mark.long
@pytest.mark.parametrize("name", ["bert", "lowercase", "nfkc", "nfkd", "strip-accents", *SPLITS])
def test_a_part_on_every_character(tmp_path, name):
    assert_as_tokenizers(spelt_part(tmp_path, name), each_character_in("a{}" if name in SPLITS else "\u0345{}\u0334"))


MODELS = {
    "wordpiece": wordpiece,
    "short-words": lambda: wordpiece("@", max_input_chars_per_word=4),
    "no-prefix": lambda: wordpiece(""),
    "unigram": unigram,
    "bytes": lambda: unigram(BYTE_TOKENS, byte_fallback=True),
    "some-bytes": lambda: unigram(BYTE_TOKENS[:128], byte_fallback=True),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(tmp_path, name):
    path = saved(tmp_path, MODELS[name](), pre_tokenizer=pre_tokenizers.WhitespaceSplit())
    assert_as_tokenizers(path, [*random_texts(name, 1000), "a" * 100, "a" * 101, "é" * 100, "a" * 2**16, "文" * 2**10])


def bert_file(folder):
    """Its parts are not those that the class builds."""
    tokenizer = wordpiece()
    tokenizer.enable_truncation(7, direction="left")
    tokenizer.enable_padding(length=40)
    frame = processors.BertProcessing(("[MASK]", 4), ("[CLS]", 2))
    saved(folder, tokenizer, normalizer=normalizers.NFKC(), pre_tokenizer=SPLITS["whitespace"], post_processor=frame)


def usual_bert_file(folder):
    frame = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer = wordpiece()
    tokenizer.add_special_tokens(BERT_TOKENS)
    saved(folder, tokenizer, normalizer=NORMALIZERS["bert"], pre_tokenizer=SPLITS["bert-split"], post_processor=frame)


def vocab_file(folder):
    lines = [*BERT_TOKENS, "?", *(prefix + piece for piece in pieces() if piece.isalnum() for prefix in ("", "##"))]
    folder.mkdir()
    (folder / "vocab.txt").write_bytes("\n".join([*lines, "Z \u2028\r", "", "a"]).encode())


def roberta_file(folder):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "<mask>"]
    model = models.BPE({token: id_ for id_, token in enumerate(tokens)}, [("Ġ", "a")])
    saved(folder, Tokenizer(model), normalizer=normalizers.Lowercase(), pre_tokenizer=pre_tokenizers.ByteLevel(False))


def unigram_file(folder):
    saved(folder, unigram(), normalizer=normalizers.NFKC(), pre_tokenizer=pre_tokenizers.Metaspace())


GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
# What writes the vocabulary, the model's type, and tokenizer_config.json.
FOLDERS = {
    "bert": (bert_file, "bert", {}),
    "cased": (bert_file, "bert", {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}),
    "renamed": (bert_file, "bert", {"unk_token": "a", "cls_token": "<new>", "truncation_side": "right"}),
    "added": (bert_file, "bert", {"added_tokens_decoder": {"9999": added("<NEW>", False) | {"normalized": True}}}),
    "generic": (bert_file, "bert", GENERIC),
    "generic-with-types": (bert_file, "bert", GENERIC | {"model_input_names": ["input_ids", "token_type_ids"]}),
    "imposed": (bert_file, "modernbert", {"tokenizer_class": "BertTokenizer"}),
    "mobilebert": (bert_file, "bert", {"tokenizer_class": "MobileBertTokenizer"}),
    "electra": (vocab_file, "bert", {"tokenizer_class": "ElectraTokenizerFast"}),
    "convbert": (usual_bert_file, "bert", {"tokenizer_class": "ConvBertTokenizer"}),
    "dpr": (usual_bert_file, "bert", {"tokenizer_class": "DPRQuestionEncoderTokenizer"}),
    "vocab": (vocab_file, "bert", {"strip_accents": False}),
    "distilbert": (vocab_file, "distilbert", {"tokenizer_class": "DistilBertTokenizerFast", "unk_token": "?"}),
    "roberta": (roberta_file, "roberta", {}),
    "roberta-prefixed": (roberta_file, "roberta", {"add_prefix_space": True}),
    "xlm-roberta": (unigram_file, "xlm-roberta", {}),
    "xlm-roberta-unprefixed": (unigram_file, "xlm-roberta", {"add_prefix_space": False}),
}


def write_folder(folder, name):
    write_vocabulary, model_type, config = FOLDERS[name]
    write_vocabulary(folder)
    write_json(folder / "config.json", {"model_type": model_type})
    write_json(folder / "tokenizer_config.json", config)
    return folder


@pytest.mark.parametrize("name", FOLDERS)
def test_classes(tmp_path, name):
    assert_as_transformers(write_folder(tmp_path / "source", name), random_texts(name, 300))


def assert_export_keeps_the_ids(tmp_path, source, vocabulary):
    texts = random_texts("export", 300)
    model = write_json(tmp_path / "model/config.json", TINY_LLAMA | {"vocab_size": vocabulary})
    data = write_records(tmp_path / "texts.jsonl", [{"input_ids": [9, 9 + n], "label": n % 2} for n in range(8)])
    run = Run(tmp_path, run__task="classify", run__model=model, run__tokenizer=source, loader__data=data, run__steps=1)
    final = run.run().folder / "final"
    shutil.copy(source / "config.json", final)
    assert ours(final, texts) == ours(source, texts)
    assert_as_transformers(final, texts)
    assert "token_type_ids" not in AutoTokenizer.from_pretrained(final).model_input_names
    alone = Tokenizer.from_file(str(final / "tokenizer.json"))
    alone.no_truncation()
    alone.no_padding()
    wanted = [row["input_ids"] for row in ours(source, texts, "--classify", 10**6)]
    assert_same(texts, [each.ids for each in alone.encode_batch(texts)], wanted)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ("vocab", "xlm-roberta") else pytest.mark.long) for name in FOLDERS]
)
def test_exports(tmp_path, name):
    assert_export_keeps_the_ids(tmp_path, write_folder(tmp_path / "source", name), 8192)


@pytest.mark.long
@pytest.mark.parametrize("tune", ["full", "lora"])
@pytest.mark.parametrize(
    ("name", "model_type", "types"),
    [("bert", "roberta", 1), ("generic-with-types", "bert", 1), ("bert", "roberta", 2), ("dpr", "roberta", 2)],
)
def test_an_export_gives_types_only_to_a_model_that_has_them(tmp_path, name, model_type, types, tune):
    source = write_folder(tmp_path / "source", name)
    config = ENCODER_CASES["bert"].config | {"model_type": model_type, "type_vocab_size": types, "vocab_size": 8192}
    AutoModel.from_config(AutoConfig.for_model(**config)).save_pretrained(tmp_path / "model")
    data = write_records(tmp_path / "pairs.jsonl", [{"text": "a", "text_pair": "b", "label": n % 2} for n in range(8)])
    settings = {"run__tokenizer": source, "loader__data": data, "run__steps": 1, "trainer__tune": tune}
    run = Run(tmp_path, run__model=tmp_path / "model", **settings).run()
    folders = [run.folder / "final"]
    for options in [[], ["--merge"]] if tune == "lora" else [[]]:
        folders.append(tmp_path / f"export{len(folders)}")
        gradpipe("export", run.folder, folders[-1], *options)
    for folder in folders:
        given = AutoTokenizer.from_pretrained(folder)("a", "b").get("token_type_ids")
        assert given == ([0, 0, 0, 1, 1] if types > 1 else None), folder


ONLY_VOCAB = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PUBLISHED = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "distilbert/distilbert-base-uncased",
    ONLY_VOCAB,
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
]


def published(name):
    return download(name, allow_patterns=["config.json", "*token*.json", "vocab.*", "merges.txt"])


@pytest.mark.long
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers(name):
    folder = published(name)
    reference = AutoTokenizer.from_pretrained(folder)
    if "distilbert" in name:  # the model has no token types
        reference.model_input_names = ["input_ids", "attention_mask"]
    prose = shared_file("text/wikitext2-valid.txt").read_text(encoding="utf-8")[:100_000]
    entries = " ".join(sorted(reference.get_vocab())[::5])
    runs = [each * count for each in "a.0 中" for count in (*range(1, 40), 100, 101, 2**14)]
    texts = [*random_texts(name, 3000), prose, entries, *runs, *each_character_in("a{} ")]
    assert_as_transformers(folder, texts, reference)


@pytest.mark.long
def test_the_published_charsmap_at_every_kind_of_grapheme(tmp_path):
    """The table has the ordinal indicator, so whatever joins it in a short grapheme is lost."""
    part = Tokenizer.from_file(str(published("FacebookAI/xlm-roberta-base") / "tokenizer.json")).normalizer
    path = saved(tmp_path, spelling(), normalizer=part, pre_tokenizer=pre_tokenizers.ByteLevel(False, use_regex=False))
    assert_as_tokenizers(path, [*random_texts("charsmap", 20000), *each_character_in("ª{0}\n{0}ª\u0301\n")])


@pytest.mark.long
@pytest.mark.parametrize(("name", "vocabulary"), [(ONLY_VOCAB, 30522), ("FacebookAI/xlm-roberta-base", 250002)])
def test_exports_of_published_tokenizers(tmp_path, name, vocabulary):
    assert_export_keeps_the_ids(tmp_path, published(name), vocabulary)
