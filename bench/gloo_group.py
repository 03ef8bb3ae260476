"""PyTorch's ranks, on loopback."""

import os
from pathlib import Path


def join(ranks: int, meeting_file: Path) -> int:
    """Forks the other ranks, so it comes before any work. Returns this one's number."""
    import torch.distributed

    rank = next((each for each in range(1, ranks) if os.fork() == 0), 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=meeting_file.as_uri(), rank=rank, world_size=ranks)
    return rank
