"""llama.cpp's server and Ollama, each on a port of the loopback for as long as a test needs it."""

import json
import os
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import pytest

import llama_cpp
from harness import ROOT, wait_until


@contextmanager
def serving(command, ready, home):
    """Yields a function that posts to it. Its proxy is a port of our own that takes no calls."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def post(path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as answer:
            return json.load(answer)

    def is_up():
        assert server.poll() is None, (home / "server.log").read_text()[-3000:]
        with suppress(OSError):
            return post(ready)

    with socket.socket() as closed, open(home / "server.log", "w") as log:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        post.environment = {"HOME": str(home), "PATH": os.defpath, "HTTPS_PROXY": proxy, "HTTP_PROXY": proxy}
        post.environment |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "LLAMA_ARG_PORT": str(port)}
        server = subprocess.Popen(command, env=post.environment, stdout=log, stderr=log)
        try:
            wait_until(is_up, "the server")
            yield post
        finally:
            server.terminate()
            server.wait()


def llama_server(path):
    llama_cpp.require()
    command = [llama_cpp.HOME / "bin/llama-server", "-m", path, "--host", "127.0.0.1", "-c", "512", "-t", "1"]
    return serving(command, "/health", path.parent)


@contextmanager
def ollama(path):
    program = ROOT / "build/ollama/bin/ollama"
    if not program.exists():
        pytest.skip("Ollama is not here: make build/ollama")
    with serving([program, "serve"], "/api/version", path.parent) as post:
        create = [program, "create", "tuned", "-f", path.with_suffix(".Modelfile")]
        done = subprocess.run(create, env=post.environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        try:
            yield lambda path="/api/chat", **keys: post(path, {"model": "tuned", "stream": False} | keys)
        finally:
            post("/api/generate", {"model": "tuned", "keep_alive": 0})
