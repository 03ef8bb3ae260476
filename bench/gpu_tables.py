"""The GPU benchmark's results as text."""

from contestant import Record
from gpu_runs import Entry
from gpu_works import REHEARSAL, Work
from kernel_calls import describe_calls

KERNELS_SHOWN = 10


def gigabytes(count: int | None) -> str:
    return f"{count / 1e9:.1f} GB" if count else "-"


def speeds(work: Work, entries: list[Entry], peer: Entry | None) -> list[str]:
    """Both sides' MFU counts FLOPs as gradpipe's records do."""
    known = [each for each in entries if "mfu" in each.last]
    peak_rates = [each.tokens[-1] / each.last["step_seconds"] / each.last["mfu"] for each in known]
    unit = "images/s" if work.kind == "images" else "tokens/s"
    lines = [f"{'':<24}{'micro':>6}{unit:>10}{'ratio':>7}{'MFU':>7}{'memory':>10}{'in tensors':>12}{'step 1':>8}"]
    for entry in entries:
        line, rate = f"{entry.name:<24}{entry.micro_batch or 'auto':>6}", entry.tokens_per_second
        if entry.problem:
            lines.append(f"{line}  {entry.problem}")
            continue
        ratio = f"{rate / peer.tokens_per_second:.2f}" if peer else "-"
        mfu = f"{rate / peak_rates[0]:.1%}" if peak_rates else "-"
        memory = f"{gigabytes(entry.driver_bytes):>10}{gigabytes(entry.last.get('device_bytes')):>12}"
        lines.append(f"{line}{rate:>10,.0f}{ratio:>7}{mfu:>7}{memory}{entry.first_step_seconds:>6.0f} s")
    return lines


def verdict(figure: float, mark: float) -> str:
    return "not judged in a rehearsal" if REHEARSAL else "met" if figure >= mark else "MISSED"


def marks(work: Work, ours: Entry, peer: Entry | None) -> list[str]:
    lines, rate = [], ours.tokens_per_second
    if work.ratio_mark and peer:
        ratio = rate / peer.tokens_per_second
        lines.append(f"mark: {work.ratio_mark} times {peer.name}; {ratio:.3f}, {verdict(ratio, work.ratio_mark)}")
    if work.h100_mark:
        outcome = verdict(rate, work.h100_mark) if "H100" in ours.device else "but this is no H100"
        lines.append(f"mark: {work.h100_mark:,} tokens/s on an H100; {rate:,.0f}, {outcome}")
    return lines


def time_by_kernel(profile: Record) -> list[str]:
    rows = [(f"{each['name']} {each.get('path', '')}", each["calls"], each["seconds"]) for each in profile["kernels"]]
    rows, rest = rows[:KERNELS_SHOWN], rows[KERNELS_SHOWN:]
    if rest:
        rows.append((f"{len(rest)} others", sum(row[1] for row in rest), sum(row[2] for row in rest)))
    total = sum(row[2] for row in rows)
    lines = [f"{'kernel, in one step':<30}{'calls':>10}{'ms':>9}{'share':>7}"]
    return lines + [f"{name:<30}{calls:>10}{1000 * time:>9.1f}{time / total:>7.1%}" for name, calls, time in rows]


def tabulate(work: Work, entries: list[Entry]) -> list[str]:
    """The first entry is gradpipe with its default settings, which the marks are for."""
    ours = entries[0]
    peer = next((entry for entry in entries if entry.is_peer and not entry.problem), None)
    lines = speeds(work, entries, peer) + ([] if ours.problem else marks(work, ours, peer))
    lines += [
        f"calls of {entry.name}: {describe_calls(entry.kernel_calls)}" for entry in entries[:2] if entry.kernel_calls
    ]
    lines += time_by_kernel(ours.profile) if ours.profile else []
    lines += dict.fromkeys(f"warning: {warning}" for entry in entries for warning in entry.warnings)
    for entry in entries:
        lines += [
            f"FAULT: {entry.name}: no library served {each['kernel']}: {each['cause']}" for each in entry.unserved
        ]
    return lines
