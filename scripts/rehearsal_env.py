"""Makes a Python environment that has only what a GPU node is expected to have, out of the one that runs this.

usage: PYTHON scripts/rehearsal_env.py FOLDER. The packages are links, so it takes no room and no network.
"""

import importlib.metadata
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# A node has msgpack too, but no check needs it.
ON_A_NODE = ["torch", "transformers", "peft", "pytest", "pytest-xdist", "psutil"]
OWNERS = importlib.metadata.packages_distributions()


def with_their_needs(names: list[str]) -> set[str]:
    found = list(map(canonicalize_name, names))
    for name in found:
        for need in map(Requirement, importlib.metadata.requires(name) or []):
            if (not need.marker or need.marker.evaluate({"extra": ""})) and canonicalize_name(need.name) not in found:
                found.append(canonicalize_name(need.name))
    return set(found)


def entries_of(name: str, packages: Path) -> set[str]:
    """What a distribution has put at the top of site-packages. Some have no list of their files."""
    listed = {file.parts[0] for file in importlib.metadata.files(name) or []}
    listed |= {module for module, names in OWNERS.items() if name in set(map(canonicalize_name, names))}
    listed |= {path.name for path in packages.glob("*-info") if canonicalize_name(path.name.partition("-")[0]) == name}
    return {entry for entry in listed - {"..", "__pycache__"} if (packages / entry).exists()}


def main() -> None:
    folder, packages = Path(sys.argv[1]), Path(sysconfig.get_path("purelib"))
    if folder.exists():
        sys.exit(f"{folder} exists already")
    venv.create(folder, symlinks=True)
    (linked,) = folder.glob("lib/*/site-packages")
    for entry in {entry for name in with_their_needs(ON_A_NODE) for entry in entries_of(name, packages)}:
        (linked / entry).symlink_to(packages / entry)


if __name__ == "__main__":
    main()
