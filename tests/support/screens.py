"""What a command prints on a terminal."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios

from harness import GRADPIPE


def on_terminal(*arguments, columns=80, rows=24, **environment):
    """All that it wrote, with plain newlines."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    process = subprocess.Popen([GRADPIPE, *map(str, arguments)], stdout=theirs, env=environment)
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):
        while piece := os.read(ours, 65536):
            screen += piece
    os.close(ours)
    assert process.wait() == 0
    return screen.decode().replace("\r\n", "\n")


def plain(shown):
    """Without colours, and without the rows that were overwritten."""
    return re.sub(r"[^\n]*\r\033\[K", "", re.sub(r"\033\[\d*m", "", shown))
