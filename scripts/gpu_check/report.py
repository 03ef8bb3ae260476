"""The folder of logs: the newest result of each step that has been run into it, by this command or an earlier one.

logs.tar.gz holds everything, and the other files are written from it. Each is replaced whole and at once, so a
command that is killed leaves them readable.
"""

import fcntl
import io
import json
import os
import tarfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

PASS, FAIL, SKIPPED, UNFINISHED = "pass", "FAIL", "skipped", "unfinished"
NO_GPU_RESULT = "REHEARSAL: the host runner stood in for the GPU. This is NOT a GPU result."
# With fewer than 16 steps, no file reaches 16 MiB.
STEP_BYTES, OUTPUT_BYTES, RUN_FILE_BYTES = 1 << 20, 256 << 10, 32 << 10
RESULT_FILE = "result.json"


@dataclass
class Result:
    verdict: str
    detail: str
    works: list[dict[str, Any]] = field(default_factory=list)  # a benchmark's figures
    repeat: list[str] = field(default_factory=list)  # a command that repeats what failed


@dataclass
class Row:
    result: Result
    build: str
    rehearsal: bool
    turned_off: str
    began: float
    seconds: float = 0
    logs: dict[str, str] = field(default_factory=dict)


def clipped(path: Path, limit: int) -> str:
    """The file's start and end."""
    with path.open("rb") as file:
        raw = file.read(limit)
        if (size := file.seek(0, os.SEEK_END)) > limit:
            file.seek(size - limit // 2)
            raw = raw[: limit // 2] + b"\n[...]\n" + file.read(limit // 2)
    return raw.decode(errors="replace")


def read_logs(folder: Path) -> dict[str, str]:
    """A step's own output, and then as much as fits of what its runs wrote. They may still be at work."""
    logs, room = {}, STEP_BYTES
    found = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    for path in sorted(found, key=lambda path: (path.parent != folder, path.name != "output.log", path)):
        if path.suffix != ".log" and path.name not in ("run.pipe", "metrics.jsonl"):
            continue
        name = str(path.relative_to(folder))
        with suppress(FileNotFoundError):
            text = clipped(path, OUTPUT_BYTES if path.parent == folder else RUN_FILE_BYTES)
            if text and (size := len(f"===== {folder.name}/{name}\n{text}\n".encode())) <= room:
                logs[name], room = text, room - size
    return logs


def unpack(path: Path) -> dict[str, Row]:
    with tarfile.open(path) as archive:
        texts = {each.name: file.read().decode() for each in archive if (file := archive.extractfile(each))}
    rows = {}
    for step in (name.partition("/")[0] for name in texts if name.partition("/")[2] == RESULT_FILE):
        logs = {name.partition("/")[2]: text for name, text in texts.items() if name.startswith(f"{step}/")}
        fields = json.loads(logs.pop(RESULT_FILE))
        rows[step] = Row(**{**fields, "result": Result(**fields["result"]), "logs": logs})
    return rows


def pack(rows: dict[str, Row]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        for step, row in rows.items():
            fields = {key: value for key, value in asdict(row).items() if key != "logs"}
            for name, text in {RESULT_FILE: json.dumps(fields, indent=2), **row.logs}.items():
                member, raw = tarfile.TarInfo(f"{step}/{name}"), text.encode()
                member.size, member.mtime = len(raw), int(row.began)
                archive.addfile(member, io.BytesIO(raw))
    return packed.getvalue()


class Report:
    """Raises OSError if the folder cannot be used, and BlockingIOError if another command is using it."""

    def __init__(self, folder: Path, steps: Sequence[str], build: str, versions: list[str]) -> None:
        self.folder, self.steps, self.build, self.versions = folder, steps, build, versions
        folder.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        archive = folder / "logs.tar.gz"
        try:
            self.rows = unpack(archive) if archive.exists() else {}
        except (tarfile.TarError, EOFError, ValueError, TypeError) as cause:
            raise OSError(f"{archive} is damaged: {cause}") from cause
        self.write()

    def ordered_rows(self) -> dict[str, Row]:
        return {step: self.rows[step] for step in self.steps if step in self.rows}

    def lines_of(self, step: str) -> str:
        row = self.rows[step]
        lines = row.result.detail.splitlines() or [""]
        if row.turned_off:
            lines.append(f"(with GRADPIPE_CUDA_OFF={row.turned_off})")
        if row.build != self.build:
            lines.append(f"(a result of another build, {row.build}, from {time.ctime(row.began)})")
        return f"{step:<11}{row.result.verdict:<11}{row.seconds:>7.0f}  " + "\n    ".join(lines)

    def table(self) -> str:
        lines = [*self.versions, "", f"{'step':<11}{'result':<11}{'seconds':>7}  figure, or why"]
        lines += map(self.lines_of, self.ordered_rows())
        if absent := [step for step in self.steps if step not in self.rows]:
            lines.append(f"not run: {', '.join(absent)}")
        if any(row.rehearsal for row in self.rows.values()):
            lines = [NO_GPU_RESULT, *lines, NO_GPU_RESULT]
        return "\n".join(lines) + "\n"

    def replace(self, name: str, content: bytes) -> None:
        aside = self.folder / "being-written"
        aside.write_bytes(content)
        aside.replace(self.folder / name)

    def write(self) -> None:
        rows, table = self.ordered_rows(), self.table()
        logs = [f"===== {step}/{name}\n{text}" for step, row in rows.items() for name, text in row.logs.items()]
        works = [{"step": step, **work} for step, row in rows.items() for work in row.result.works]
        self.replace("logs.tar.gz", pack(rows))
        self.replace("all.log", "\n".join([table, *logs]).encode(errors="replace"))
        self.replace("bench.json", json.dumps(works, indent=2).encode() + b"\n")
        self.replace("summary.txt", table.encode(errors="replace"))
