"""A hub on the loopback interface, with a second server that holds the large files, as the real one has."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote, urlsplit

TOKEN = "hf_made_up_for_the_tests"
PAGE_FILES = 4


def is_large(path):
    return path.endswith((".safetensors", ".bin", ".jsonl"))


def blob_name(path, content):
    if is_large(path):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": length or len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server.hub
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        seen = SimpleNamespace(path=self.path, token=self.token, range=self.headers["Range"], server=self.server)
        hub.requests.append(seen)
        parts = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        if hub.outage:
            return self.answer(*hub.outage)
        if hub.rate_limits:
            return self.answer(429, RateLimit=hub.rate_limits.pop())
        if self.server is hub.store:
            return self.send_file(parts[2], hub.blobs[parts[1]], X_Repo_Commit=parts[0], ETag=f'"{parts[1]}"')
        is_api = parts[0] == "api"
        parts = parts[1 + (parts[1] == "models") :] if is_api else parts
        cut = 3 if parts[0] == "datasets" else 1 if parts[0] in hub.repositories else 2
        self.serve("/".join(parts[:cut]), parts[cut], parts[cut + 1], "/".join(parts[cut + 2 :]))

    do_HEAD = do_GET

    def serve(self, name, question, revision, path):
        hub = self.server.hub
        if name in hub.renamed:
            return self.answer(307, Location=self.path.replace(name, hub.renamed[name]))
        if self.token not in (None, TOKEN):
            return self.answer(401, X_Error_Message="Invalid credentials in Authorization header")
        repository = hub.repositories.get(name)
        if not repository or (repository.access == "private" and not self.token):
            return self.answer(404 if self.token else 401, X_Error_Code="RepoNotFound")
        commit = repository.refs.get(revision, revision)
        if commit not in repository.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        files, barred = repository.commits[commit], repository.access == "gated" and not self.token
        if question == "revision":
            self.answer(200, json.dumps({"id": name, "sha": commit}).encode())
            return hub.after_resolve()
        if question == "tree":
            return self.send_listing(files, barred)
        if barred:
            return self.answer(401, X_Error_Code="GatedRepo")
        blob = blob_name(path, files[path])
        if not is_large(path):
            return self.send_file(path, files[path], X_Repo_Commit=commit, ETag=f'"{blob}"')
        self.answer(
            302,
            Location=f"{hub.store_url}/{commit}/{blob}/{quote(path, safe='')}?signature=secret",
            X_Repo_Commit=commit,
            X_Linked_Etag=f'"{blob}"',
            X_Linked_Size=len(files[path]),
        )

    def send_listing(self, files, barred):
        entries = [{"type": "directory", "path": "onnx", "oid": "0" * 40, "size": 0}]
        for path, content in reversed(files.items()):
            entries.append({"type": "file", "path": path, "size": len(content), "oid": blob_name("", content)})
            if is_large(path):
                oid = "*" * 64 if barred else blob_name(path, content)
                entries[-1]["lfs"] = {"oid": oid, "size": len(content), "pointerSize": 130}
        address = urlsplit(self.path)
        first = int(parse_qs(address.query).get("cursor", ["0"])[0])
        after = first + PAGE_FILES
        link = {"Link": f'<{self.server.hub.url}{address.path}?cursor={after}>; rel="next"'}
        self.answer(200, json.dumps(entries[first:after]).encode(), **(link if after < len(entries) else {}))

    def send_file(self, path, content, **headers):
        hub = self.server.hub
        if self.command == "HEAD":
            return self.answer(200, content, **headers)
        fault = hub.faults[path].pop(0) if hub.faults.get(path) else None
        hub.sent.append(path)
        first = int(self.headers["Range"][6:-1]) if self.headers["Range"] and fault != "whole" else 0
        body = {"damage": content[:-1] + bytes([content[-1] ^ 1]), "pad": content + b"more"}.get(fault, content)[first:]
        if first:
            headers["Content_Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
        if fault == "busy":
            return self.answer(503)
        half = len(body) // 2 if fault in ("cut", "hold") else len(body)
        self.answer(206 if first else 200, body[:half], len(body), **headers)
        if fault == "hold":
            hub.released.wait()
            self.wfile.write(body[half:])
        self.close_connection = fault == "cut"


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Clients are killed on purpose."""


class MockHub:
    """`faults` maps a path to what goes wrong on its next transfers: cut, hold (until `released`), busy, damage, pad,
    or whole (Range is ignored). `outage` is the status and body of every answer. `sent` has each transfer's path.
    Each of `rate_limits` is the header with which one request is turned away."""

    def __init__(self):
        self.repositories, self.blobs, self.renamed, self.faults = {}, {}, {}, {}
        self.requests, self.sent, self.rate_limits = [], [], []
        self.outage, self.released, self.after_resolve = None, threading.Event(), lambda: None
        self.front, self.store = Server(self), Server(self)
        self.url, self.store_url = (f"http://127.0.0.1:{each.server_port}" for each in (self.front, self.store))

    def push(self, name, files, branch="main", access="public"):
        repository = self.repositories.setdefault(name, SimpleNamespace(refs={}, commits={}, access=access))
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        repository.commits[commit] = files
        repository.refs[branch] = commit
        self.blobs.update({blob_name(path, content): content for path, content in files.items()})
        return commit

    def close(self):
        self.released.set()
        for server in (self.front, self.store):
            server.shutdown()
            server.server_close()
