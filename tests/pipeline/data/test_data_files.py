"""The same records from JSON arrays, CSV, TSV and Parquet, however they were saved."""

import csv
import gzip
import io
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, Run, gradpipe, refused, shared_file, write_records

RECORDS = [
    {"text": "plain", "label": "yes"},
    {"text": 'a comma, a ; and a "quote"', "label": "no"},
    {"text": " two\nlines\tand é 😀 ", "label": "maybe"},
    {"text": '"]} \\', "label": "yes"},
]
EXPECTED = [
    {"input_ids": list(record["text"].encode()), "label": ["maybe", "no", "yes"].index(record["label"])}
    for record in RECORDS
]


def classifying(base, name, content=None, **settings):
    if content is not None:
        (base / name).write_bytes(content.encode() if isinstance(content, str) else content)
    usual = {"run__task": "classify", "run__steps": None, "loader__shuffle": "false", "loader__seq_len": 64}
    return Run(base, loader__data=base / name, **usual | settings)


def table(records=RECORDS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *(record.values() for record in records)])
    return out.getvalue()


def texts(run, *overrides):
    return [bytes(row["input_ids"]).decode() for row in run.rows(*overrides)]


def origins(run, *overrides):
    shown = gradpipe("data", run.manifest, *overrides).stdout.splitlines()
    return [int(line.rpartition(":")[2]) for line in shown if line.startswith("=== row")]


SAVED = {
    "array.json": json.dumps(RECORDS),
    "array.jsonl": "\n" + json.dumps(RECORDS, indent=2),
    "windows.json": json.dumps(RECORDS, indent="\t", ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
    "trailing-comma.json": json.dumps(RECORDS)[:-1] + ",\n]",
    "joined.json": json.dumps(RECORDS[:1]) + "\n" + json.dumps(RECORDS[1:]),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "capitals.jsonl": "\n".join(json.dumps({"Text": each["text"], "LABEL": each["label"]}) for each in RECORDS),
    "clean.csv": table(),
    "clean.tsv": table(delimiter="\t"),
    "packed.CSV.gz": gzip.compress(table().encode()),
    "excel.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.csv": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "commas.tsv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).rstrip(),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "title.csv": 'Reviews of "May\nCategory,Cards\n\n,\n' + table(),
    "capitals.csv": table(header=("Text ", "LABEL")),
    "blank-rows.csv": table().replace("yes\n", "yes\n\n  \n,\n"),
    "pandas.csv": table([{"": index, **each} for index, each in enumerate(RECORDS)], ("", "text", "label")),
    "joined.csv": table(RECORDS[:2]) + "\ufeff" + table(RECORDS[2:]),
    "joined-quoted.csv": "".join("\ufeff" + table([each], quoting=csv.QUOTE_ALL) for each in RECORDS),
    "reordered.csv": table(RECORDS[:1])
    + table([{"label": each["label"], "text": each["text"]} for each in RECORDS[1:2]], ("label", "text"))
    + table(RECORDS[2:3], ("Text", "LABEL"))
    + table([{"": 0, **RECORDS[3]}], ("", "text", "label")),
    "spare-columns.csv": table([each | {"": " "} for each in RECORDS], ("text", "label", "", "")),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "columns.json": json.dumps({key: dict(enumerate(each[key] for each in RECORDS)) for key in RECORDS[0]}),
    "lists.json": json.dumps({key: [each[key] for each in RECORDS] for key in RECORDS[0]}) + "\n",
    "index.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": list(RECORDS[0]), "data": [list(each.values()) for each in RECORDS]}),
    "not-a-number.jsonl": "\n".join(json.dumps(each | {"score": math.nan, "max": -math.inf}) for each in RECORDS),
    "lines.txt": "\n".join(map(json.dumps, RECORDS)),
    "array": json.dumps(RECORDS, indent=1),
    "table.dat": table(delimiter="\t"),
    "other-names.csv": table(header=("review", "sentiment")),
}


def test_files_as_people_save_them(tmp_path):
    for name, content in SAVED.items():
        run = classifying(tmp_path, name, content)
    read = {name: [] for name in SAVED}
    for row in run.rows("loader.data=" + ",".join(f"{name}={tmp_path / name}" for name in SAVED)):
        read[row.pop("task")].append(row)
    assert read == dict.fromkeys(SAVED, EXPECTED)


def test_quotes_in_a_table_that_has_no_quoting(tmp_path):
    lines = ['"Opens here', 'and closes here"', '"whole"', 'a 5" disk']
    content = "sentence\tlabel\n" + "".join(f"{line}\t{index % 2}\n" for index, line in enumerate(lines))
    assert texts(classifying(tmp_path, "a.tsv", content)) == lines
    assert texts(classifying(tmp_path, "a.csv", 'text,label\na 5" disk,0\n"b",1\n')) == ['a 5" disk', "b"]


def test_separator_and_quoting_overrule_the_guess(tmp_path):
    run = classifying(tmp_path, "a.tsv", 'text\tlabel\n"a\t0\nb\t1\n5"\t1\nc\t0\n')
    assert texts(run, "loader.quoting=false") == ['"a', "b", '5"', "c"]
    assert texts(run, "loader.quoting=true", "loader.separator=tab") == ["a\t0\nb\t1\n5", "c"]
    run = classifying(tmp_path, "a.txt", "text^label\na, b^0\nc^1\n")
    assert texts(run, "loader.separator=^") == ["a, b", "c"]
    refused("data", run.manifest, "loader.separator=ab", naming=["loader.separator", "one ASCII character"])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_another_encoding_is_named_and_never_guessed(tmp_path, name):
    records = [{"text": "café ’€’", "label": 0}, {"text": "tea", "label": 1}, {"text": "milk", "label": 0}]
    content = table(records) if name == "a.csv" else "\n".join(json.dumps(each, ensure_ascii=False) for each in records)
    run = classifying(tmp_path, name, content.encode("cp1252"), loader__on_bad_record="skip")
    refused("data", run.manifest, naming=[name, "0xe9", "loader.encoding=windows-1252"])
    assert texts(run, "loader.encoding=windows-1252") == ["café ’€’", "tea", "milk"]
    assert texts(run, "loader.encoding=utf-8") == ["tea", "milk"]
    refused("data", run.manifest, "loader.encoding=runes", naming=["loader.encoding", "iconv -l"])


def answers(run):
    """What is learned of each chat, without the default template's ending."""
    learned = [bytes(label for label in row["labels"] if 0 <= label < 256).decode() for row in run.rows()]
    return [text.strip() for text in learned]


def test_no_answer_is_learned_cut_or_under_another_header(tmp_path):
    content = "question,answer,\na,1,\nb,red, white\ncompletion,prompt\n2,c\nAnswer,Question\n3,d\nanswer,answer\n"
    run = classifying(tmp_path, "a.csv", content, run__task=None, loader__seq_len=200, loader__on_bad_record="skip")
    assert answers(run) == ["1", "3", "answer"]
    ignoring = ["loader.on_bad_record=stop", "loader.ignore_fields=column_3"]
    refused("data", run.manifest, *ignoring, naming=["a.csv:4", "a second header"])


def test_a_huge_integer_leaves_every_value_as_written(tmp_path):
    lines = [f'{{"id": {2**64}, "question": "NaN {2**64}", "answer": {each}}}' for each in (4, 2**63, -(10**30), 0.5)]
    run = classifying(tmp_path, "a.jsonl", "\n".join(lines), run__task=None, loader__seq_len=200)
    assert answers(run) == ["4", str(2**63), str(-(10**30)), "0.5"]
    assert f"NaN {2**64}".encode() in bytes(id for id in run.rows()[0]["input_ids"] if id < 256)


@pytest.mark.parametrize("arguments", [{"a": {"b": 1}, "n": 2**64}, json.dumps({"n": 2**64})], ids=["object", "text"])
def test_a_huge_integer_never_gets_quotes_in_a_call(tmp_path, arguments):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
    content = json.dumps({"messages": [{"role": "user", "content": "a"}, call]})
    refused("data", classifying(tmp_path, "a.jsonl", content, run__task=None).manifest, naming=["beyond 64 bits"])


def test_text_that_only_looks_like_records_stays_text(tmp_path):
    prose = ["text, as we know it, is old.\nIt has lasted.\n", '{"a": 1} is JSON.\n', "[1] A note\n", "{braces}\n"]
    (tmp_path / "prose").mkdir()
    for index, text in enumerate(prose):
        (tmp_path / f"prose/{index}.txt").write_text(text)
    run = classifying(tmp_path, "prose", run__task=None, loader__pack="false")
    assert [bytes(row["input_ids"][:-1]).decode() for row in run.rows()] == prose


def test_token_ids_in_a_table(tmp_path):
    run = classifying(tmp_path, "a.csv", 'input_ids,labels\n"[1, 2, 3]","[-100, -100, 3]"\n"[4,5]",\n', run__task=None)
    assert [row["labels"] for row in run.rows()] == [[-100, -100, 3], [-100, 5]]


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_records_and_lines_carry_over_many_pieces(tmp_path, name):
    records = [{"text": f'{index}\n"{"é" * (index % 50)}', "label": index % 3} for index in range(6000)]
    records[5000]["text"] *= 100_000
    content = json.dumps(records, indent=1) if name == "a.json" else table(records)
    run = classifying(tmp_path, name, content, loader__seq_len=128)
    assert run.rows() == [{"input_ids": list(each["text"].encode()[:128]), "label": each["label"]} for each in records]
    assert origins(run, "--rows", 6000)[-1] == content.count("\n") - (3 if name == "a.json" else 1)


AMBIGUOUS = {
    "headless.csv": ("good,1\nbad,0\n", "has no header row", "only: good, 1"),
    "two-texts.csv": ("claim;proof;label\na;b;1\n", "could be `claim` or `proof`", "loader.text_field"),
    "twice.csv": ("text,label,Text\na,1,b\n", "columns 1 and 3 are both named"),
    "comma.csv": ('text,label\n"a\nb",0\nwell, no,1\n', ":4: the row has 3 cells and the header 2", "quotes"),
    "spill.csv": ("label,text,\n0,a,\n1,red, white\n", ":3: cell 3 is filled", "quotes", "`column_3`"),
    "spilt-number.csv": ("label,text,Unnamed: 2\n0,a,\n1,about 1,000\n", ":3: cell 3 is filled"),
    "short.csv": ("text,label\na,0\nb\n", ":3: the row has 1 of the header's 2 cells"),
    "unclosed.csv": ('text,label\na,0\n"b,1\nc,0\n"d",1\n', ":3: a quoted cell is not closed"),
    "latin.csv": (b"text,label\na,0\ncaf\xe9,1\n", ":3: the byte 0xe9 is not valid UTF-8"),
    "header-only.csv": ("text,label\n", "holds no usable record"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-2], "its array has no closing ]"),
    "cut-record.json": (json.dumps(RECORDS, indent=1)[:60], ":7: record 2: the record is cut short"),
    "one-line.json": (json.dumps([*RECORDS, {"text": None, "label": 1}]), ":1: record 5: `text` is null"),
    "splits.json": (json.dumps({"train": RECORDS, "test": RECORDS}), "only: train, test", "flatten the file"),
    "late-class.csv": ("good,yes\n" * 20 + "a lesson,class\n" + "bad,no\nfine,yes\n", "has no header row"),
    "first-class.csv": ("a lesson,class\nbad,no\na course,class\n", "has no header row", "one of its labels"),
    "late-header.csv": ("good,yes\nbad,no\ntext,label\nfine,yes\n", "has no header row"),
    "joining.tsv": ('text\tlabel\n"a\t0\nb\t1\n5"\t1\nc\t0\n', ":2: quotes join", "loader.quoting=false"),
    "python.csv": ("text,label\n\"[{'role': 'user', 'content': 'a'}]\",0\n", ":2:", "Python's quoting"),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, name):
    content, *cause = AMBIGUOUS[name]
    refused("data", classifying(tmp_path, name, content).manifest, naming=[name, *cause])


def test_skipping_loses_only_the_bad_records(tmp_path):
    content = 'text,label\na,0\n"b,1\nc,1\nd,e,0\n"f",\n"g\nh",1\n'
    run = classifying(tmp_path, "a.csv", content, loader__on_bad_record="skip")
    assert (texts(run), origins(run)) == (["a", "c", "g\nh"], [2, 4, 7])
    assert (run.check()["usable_records"], run.check()["dropped_records"]) == (3, 3)
    content = '[{"text": "a", "label": 0}, 5, {"text": "\\ud800", "label": 0},\n{"text": "b", "label": 1}]'
    assert texts(classifying(tmp_path, "a.json", content, loader__on_bad_record="skip")) == ["a", "b"]
    run = classifying(tmp_path, "a.json", content.replace("0}, 5", "0, 5"), loader__on_bad_record="skip")
    refused("data", run.manifest, naming=["a.json:1: record 1: invalid JSON"])  # it would take the rest with it


@pytest.mark.parametrize(
    ("name", "dialect"), [("banking77-test.csv", {}), ("sst2-dev.tsv", {"delimiter": "\t", "quoting": csv.QUOTE_NONE})]
)
def test_published_tables(tmp_path, name, dialect):
    path = shared_file(f"classify/{name}")
    with path.open(encoding="utf-8") as lines:
        _, *records = csv.reader(lines, **dialect)
    classes = sorted({label for _, label in records})
    expected = [{"input_ids": list(text.encode()), "label": classes.index(label)} for text, label in records]
    assert classifying(tmp_path, path, loader__seq_len=1000).rows() == expected


# ---- Parquet ----

# In a process that has loaded no other C++ library than DuckDB's own.
RUN_SQL = """
import ctypes, sys
duckdb, database, connection = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_void_p()
assert duckdb.duckdb_open(None, ctypes.byref(database)) == 0
assert duckdb.duckdb_connect(database, ctypes.byref(connection)) == 0
assert duckdb.duckdb_query(connection, sys.argv[2].encode(), None) == 0
"""


@pytest.fixture
def write_parquet(monkeypatch):
    path = Path(os.environ.get("GRADPIPE_DUCKDB", ROOT / "build/duckdb/lib/libduckdb.so"))
    if not path.exists():
        pytest.skip("DuckDB's library is not here; `make test` installs it where there is micromamba")
    monkeypatch.setenv("GRADPIPE_DUCKDB", str(path))

    def write(to, query, options=""):
        subprocess.run(
            [sys.executable, "-c", RUN_SQL, path, f"COPY ({query}) TO '{to}' (FORMAT parquet{options})"], check=True
        )
        return to

    return write


def test_parquet_in_many_row_groups(tmp_path, write_parquet):
    query = """SELECT repeat('é', i % 20) || i AS Text, (i % 3)::TINYINT AS label, 'NaN'::DOUBLE AS score,
               DATE '2020-01-01' AS day FROM range(9000) AS numbers(i)"""
    (tmp_path / "label=7").mkdir()
    write_parquet(tmp_path / "label=7/a [1].parquet", query, ", ROW_GROUP_SIZE 2048, COMPRESSION zstd")
    run = classifying(tmp_path, "label=7")
    assert run.rows() == [{"input_ids": list(f"{'é' * (i % 20)}{i}".encode()), "label": i % 3} for i in range(9000)]
    assert origins(run, "--rows", 9000) == list(range(1, 9001))


def test_parquet_lists_and_structs(tmp_path, write_parquet):
    query = """SELECT [1, 2, 3]::USMALLINT[] AS input_ids, [-100, -100, 3]::BIGINT[] AS labels, NULL AS messages
               UNION ALL SELECT NULL, NULL, [{role: 'user', content: 'a question of some length', name: NULL},
                                             {role: 'assistant', content: 'Yes', name: 'me'}]"""
    turns = [{"role": "user", "content": "a question of some length"}, {"role": "assistant", "content": "Yes"}]
    same = write_records(
        tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, {"messages": turns}]
    )
    run = classifying(tmp_path, write_parquet(tmp_path / "a.parquet", query), run__task=None, loader__seq_len=200)
    assert run.rows() == run.rows(f"loader.data={same}")


def test_parquet_values_are_their_ordinary_text(tmp_path, write_parquet, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    values = {
        "DATE '2024-02-29'": "2024-02-29",
        "TIMESTAMP '2024-02-29 13:14:15'": "2024-02-29 13:14:15",
        "TIMESTAMPTZ '2024-02-29 13:14:15+00'": "2024-02-29 13:14:15+00",
        "12.50::DECIMAL(6, 2)": "12.50",
        "0.1::FLOAT": "0.1",
        f"{2**64 - 1}::UBIGINT": str(2**64 - 1),
    }
    (tmp_path / "d").mkdir()
    for index, value in enumerate(values):
        write_parquet(tmp_path / f"d/{index}.parquet", f"SELECT 'a' AS question, {value} AS answer")
    turns = """[{role: 'user', content: DATE '2024-01-01', name: NULL},
                {role: 'assistant', content: DATE '2024-01-02', name: NULL}]"""
    write_parquet(tmp_path / "d/unnamed", f"SELECT {turns} AS messages")
    run = classifying(tmp_path, "d", run__task=None, loader__seq_len=200)
    assert answers(run) == [*values.values(), "2024-01-02"]


def test_bad_parquet(tmp_path, write_parquet):
    query = "SELECT CASE WHEN i != 2500 THEN 'text ' || i END AS text, i % 2 AS label FROM range(9000) AS numbers(i)"
    path = write_parquet(tmp_path / "a.parquet", query, ", ROW_GROUP_SIZE 2048")
    run = classifying(tmp_path, path, loader__on_bad_record="skip")
    refused("data", run.manifest, "loader.on_bad_record=stop", naming=["a.parquet:2501: `text` is null"])
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2] + b"\xff" * 9000 + whole[len(whole) // 2 + 9000 :])
    refused("data", run.manifest, naming=["a.parquet is damaged"])


def test_the_advice_on_duckdb_can_be_followed(tmp_path, monkeypatch, write_parquet):
    """The library here is in a prefix that the advised command made."""
    write_parquet(tmp_path / "written", "SELECT 'a' AS text, 0 AS label UNION ALL SELECT 'b', 1")
    run = classifying(tmp_path, "a.parquet", (tmp_path / "written").read_bytes())
    prefix = Path(os.environ["GRADPIPE_DUCKDB"]).parents[1]
    monkeypatch.setenv("GRADPIPE_DUCKDB", str(tmp_path / "absent.so"))
    line = refused("data", run.manifest, naming=["micromamba create -p DIR -c conda-forge libduckdb"])
    name, _, value = line.rpartition("and set ")[2].partition("=")
    monkeypatch.setenv(name, value.replace("DIR", str(prefix)))
    assert len(run.rows()) == 2


def test_parquet_without_duckdb(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADPIPE_DUCKDB", str(tmp_path / "absent.so"))
    run = classifying(tmp_path, "a.parquet", b"PAR1\0\0\0\0PAR1")
    refused("data", run.manifest, naming=["a.parquet", "absent.so", "conda-forge libduckdb", "GRADPIPE_DUCKDB"])


# In DuckDB's place: it exits if it gets a socket or may change a file, and otherwise crashes.
FALSE_DUCKDB = r"""
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>
__attribute__((constructor)) static void start(void) {
    if (socket(AF_INET, SOCK_STREAM, 0) >= 0 || open("written", O_WRONLY | O_CREAT, 0600) >= 0 || !unlink("a.parquet"))
        _exit(9);
    abort();
}
"""


@pytest.fixture
def on_false_duckdb(tmp_path, monkeypatch):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "d.so"], input=FALSE_DUCKDB.encode(), check=True
    )
    monkeypatch.setenv("GRADPIPE_DUCKDB", str(tmp_path / "d.so"))
    monkeypatch.chdir(tmp_path)
    return classifying(tmp_path, "a.parquet", b"PAR1\0\0\0\0PAR1")


def test_duckdb_gets_no_socket_writes_no_file_and_its_crash_names_the_file(on_false_duckdb):
    refused("data", on_false_duckdb.manifest, naming=["a.parquet may be damaged", "DuckDB crashed", "Aborted"])
