"""Prints docs/options.md from what the stages in the given folder say of themselves."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

FIRST_STAGES = ["loader", "trainer", "averager", "checkpointer", "logger", "server"]
RESUME = {"fixed": "must stay", "free": "may change", "length": "may change", "content": "same content"}
PREFACE = """\
# Options

`make docs` generates this page from the stages' option tables. [manifests.md](manifests.md) has the syntax.
The last column says what a resumed run may do with the key. One that it leaves unset
[keeps the run's value](training.md#resuming)."""


def table(options: list[dict[str, Any]]) -> str:
    lines = ["| key | value | default | meaning | on resume |", "|---|---|---|---|---|"]
    for option in options:
        default = f"`{option['default']}`" if option["default"] else ""
        key = option["name"].removeprefix("run.")
        resume = RESUME[option["resume"]] + ("; local" if option["local"] else "")
        lines.append(f"| `{key}` | {option['expects']} | {default} | {option['help']} | {resume} |")
    return "\n".join(lines)


def main() -> None:
    folder = Path(sys.argv[1])
    names = dict.fromkeys(FIRST_STAGES + sorted(path.name.partition("-")[2] for path in folder.glob("gradpipe-*")))
    stages = {name: json.loads(subprocess.check_output([folder / f"gradpipe-{name}", "--describe"])) for name in names}
    own = json.loads(subprocess.check_output([folder / "gradpipe", "--describe"]))
    declared = [option for stage in [own, *stages.values()] for option in stage["options"]]
    shared: dict[str, dict[str, Any]] = {}
    for option in declared:
        if option["name"].startswith("run."):
            shared.setdefault(option["name"], option)
    parts = [PREFACE, "## [run]", "Each key goes to every stage that declares it.", table(list(shared.values()))]
    for name, stage in stages.items():
        keys = [option for option in stage["options"] if option["name"] not in shared]
        parts += [f"## [{name}]", stage["summary"], table(keys) if keys else "It has no keys."]
    print("\n\n".join(parts))


if __name__ == "__main__":
    main()
