"""Runs a stage with fail_nth.c preloaded."""

from harness import BIN, ROOT

FAIL_NTH = ROOT / "build/tests/fail_nth.so"


def failing(stage, run, note, nth, *more):
    assert FAIL_NTH.exists(), f"make {FAIL_NTH.relative_to(ROOT)}"
    settings = f"FAIL_UNDER={run.folder} FAIL_NTH={nth} FAIL_NOTE={note} {' '.join(more)}"
    sanitizer = "ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0"
    return f"{stage}.command=env LD_PRELOAD={FAIL_NTH} {sanitizer} {settings} {BIN}/gradpipe-{stage}"
