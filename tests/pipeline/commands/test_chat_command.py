"""`gradpipe chat`, from a pipe and on a terminal."""

import fcntl
import os
import pty
import select
import shutil
import subprocess
import termios

import pytest

from harness import GRADPIPE, PATIENCE_SECONDS, gradpipe, wait_until, write_json
from tutored import tutored


@pytest.fixture
def run(tmp_path_factory):
    return tutored(tmp_path_factory.getbasetemp())


def chat(run, *lines, flags=(), code=0):
    return gradpipe("chat", run.folder, "--temperature=0", *flags, input="\n".join(lines) + "\n", code=code)


class Terminal:
    def __init__(self, *arguments):
        self.side, far = pty.openpty()
        self.process = subprocess.Popen(
            [GRADPIPE, "chat", *arguments, "--temperature=0"],
            stdin=far,
            stdout=far,
            stderr=far,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(far)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.side)

    def until(self, text):
        """Returns what was shown before it."""
        while text.encode() not in self.unread:
            assert select.select([self.side], [], [], PATIENCE_SECONDS)[0], self.unread
            self.unread += os.read(self.side, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def is_editing(self):
        return not termios.tcgetattr(self.side)[3] & termios.ICANON

    def type(self, keys, prompt=">>> "):
        self.until(prompt)
        wait_until(self.is_editing, "the line editor")
        os.write(self.side, keys.encode())


def test_each_turn_sees_the_earlier_ones(run):
    assert chat(run, "a", "b", "/clear", "", "b").stdout == "yes\nagain\ntwo\nlines\n"
    assert chat(run, "a", "c", "/undo", "b", "/exit", "a").stdout.endswith("\nagain\n")
    assert chat(run, "a", "/clear", "a", "/system", '"""', "a", '"""', flags=["--system=s"]).stdout == "sir\nsir\nyes\n"
    assert chat(run, "/system s", "a").stdout == "sir\n"
    assert "cut off after 2 tokens" in chat(run, "a", flags=["--tokens=2"]).stderr
    assert "/exit takes nothing after it" in chat(run, "/exit now", code=2).stderr
    assert "no command /nope" in chat(run, "/nope", "a", code=2).stderr


def test_a_full_context_is_named(run, tmp_path):
    done = chat(run, "a", "b" * 90, "a", code=2)
    assert done.stdout == "yes\n" and "the context is full" in done.stderr and "at most 96; /clear" in done.stderr
    model = shutil.copytree(run.folder / "final", tmp_path / "endless")
    write_json(model / "generation_config.json", {"suppress_tokens": [256]})
    assert "[the context is full" in gradpipe("chat", model, input="a\n").stderr


def test_lines_are_edited_on_a_terminal(run):
    with Terminal(run.folder) as terminal:
        terminal.type("xyz\x1b[D\x7f\x01\x0ba\r")  # left, backspace, Ctrl-A, Ctrl-K
        terminal.until("\r\nyes\r\n")
        terminal.type("b" * 90 + "\r")
        terminal.until("the context is full")
        terminal.type("never sent\x03")
        terminal.until("/exit leaves")
        terminal.type("b\r")
        terminal.until("\r\nagain\r\n")
        terminal.type("/clear\r")
        terminal.type("\x1b[A\x1b[A\r")
        terminal.until("\r\ntwo\r\nlines\r\n")
        terminal.type("/clear\r")
        terminal.type("éé\x7f\r")
        terminal.until('{"k": 1}')
        terminal.type("/clear\r")
        terminal.type("d\r")
        assert "\x1b[2J" not in terminal.until("\\x1b[2J\\xc2\\x9b\\x07!")
        terminal.type("\x04")
        assert terminal.process.wait(PATIENCE_SECONDS) == 0 and not terminal.is_editing()


def test_ctrl_c_stops_an_answer_and_not_the_chat(run, tmp_path):
    model = shutil.copytree(run.folder / "final", tmp_path / "endless")
    config = model / "config.json"
    config.write_text(config.read_text().replace('embeddings": 96', 'embeddings": 100000'))
    write_json(model / "generation_config.json", {"suppress_tokens": [256]})
    with Terminal(model, "--tokens=90000") as terminal:
        for _ in range(2):
            terminal.type("a\r")
            terminal.until("\nyes")
            os.write(terminal.side, b"\x03")
            terminal.until("[stopped]")
            terminal.type("/undo\r")
        terminal.type("/exit\r")
        assert terminal.process.wait(PATIENCE_SECONDS) == 0
