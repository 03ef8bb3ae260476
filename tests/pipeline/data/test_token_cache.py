"""The token cache's folder: who may read it, what a full one loses, and `gradpipe cache`."""

import json
import os
import resource
import stat
import subprocess
from pathlib import Path

import pytest

from harness import GRADPIPE, PATIENCE_SECONDS, Run, gradpipe


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def listing(*flags):
    return json.loads(gradpipe("cache", "--json", *flags).stdout)


def names(*flags):
    return [entry["name"] for entry in listing(*flags)["entries"]]


def test_the_cache_is_private():
    usual = Path("xdg/gradpipe/tokens")
    usual.mkdir(parents=True)
    Path("shared").mkdir()
    older = Path("shared/0123456789abcdef.tokens")
    older.touch()
    for path in (usual, older.parent, older):
        path.chmod(0o755)
    for overrides in ([], ["loader.cache=shared"]):
        gradpipe("check", Run(Path.cwd()).manifest, *overrides, umask=0)
    assert (mode(usual), mode("shared")) == (0o700, 0o755)
    assert [mode(path) for path in [*usual.iterdir(), *Path("shared").iterdir()]] == [0o600] * 3


def test_without_a_home_the_folder_must_be_the_users_own(socket_folder):
    bare = {name: value for name, value in os.environ.items() if name not in ("HOME", "XDG_CACHE_HOME")}
    folder, manifest = socket_folder / f"gradpipe-{os.getuid()}-tokens", Run(Path.cwd()).manifest
    gradpipe("check", manifest, env=bare)
    assert mode(folder) == 0o700 and len(list(folder.iterdir())) == 1
    folder.symlink_to(folder.rename(socket_folder / "other"))
    assert "is a link or another user's" in gradpipe("check", manifest, env=bare, code=2).stderr
    folder.unlink()
    if os.getuid() == 0:
        folder.mkdir()
        os.chown(folder, 1, 1)
        assert "is a link or another user's" in gradpipe("check", manifest, env=bare, code=2).stderr
        folder.rmdir()


def test_a_full_cache_loses_what_was_used_longest_ago_and_nothing_of_a_live_run():
    run = Run(Path.cwd(), run__steps=10**7)
    for name in "abc":
        Path(name).write_text(name * 99)
    run.start().wait_for_step(1).ctl("pause")
    (live,) = listing()["entries"]
    for name in "aba":
        run.check(f"loader.data={name}", "run.dir=other")
    _, b, a = listing()["entries"]
    run.check("loader.data=c", "run.dir=other", f"loader.cache_limit={live['bytes'] + a['bytes'] + b['bytes'] + 9}")
    assert live["in_use"] and not a["in_use"] and names()[:-1] == [live["name"], a["name"]]
    own = Path(listing()["folder"], "notes.tokens")
    own.touch()
    assert names("--clear") == [live["name"]] and own.exists()
    run.process.terminate()
    run.end(75)
    assert gradpipe("cache", "--clear").stdout.splitlines()[-1].startswith("0 entries")


def test_a_lack_of_memory_is_no_bad_record():
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": "b", "id": [' + "[]," * 4_000_000 + "[]]}\n")
    run = Run(Path.cwd(), loader__data="a.jsonl", loader__on_bad_record="skip", loader__workers=1, run__max_restarts=0)
    if "sanitized" in str(GRADPIPE):
        pytest.skip("AddressSanitizer cannot start under a limit on addresses")
    done = subprocess.run(
        [GRADPIPE, "check", run.manifest],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20)),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 1 and "out of memory" in done.stderr and "JSON" in done.stderr
    assert not [name for name in names() if name.endswith(".tokens")]


def test_the_limit_must_be_a_size():
    assert "must be a size" in gradpipe("check", Run(Path.cwd()).manifest, "loader.cache_limit=big", code=2).stderr
