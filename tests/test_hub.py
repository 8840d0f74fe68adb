"""hf:// sources, against a small Hub of our own on the loopback address."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from safetensors.torch import save

from tests.helpers import cli, load, python, tree

INDEX = {"weight_map": {"a": "model-00001-of-00001.safetensors", "b": "mtp.safetensors"}}
WANTED = {
    "config.json": b"{}",
    "emoji.json": b"{}",
    "additional_chat_templates/tools.jinja": b"tools",
    "model.safetensors.index.json": json.dumps(INDEX).encode(),
    **{shard: save({name: torch.ones(2)}) for name, shard in INDEX["weight_map"].items()},
}
FILES = {
    **WANTED,
    "pytorch_model.bin": b"a copy",
    "onnx/config.json": b"{}",
    "head.safetensors": b"x",
}
REVISIONS = {
    hashlib.sha1(name.encode()).hexdigest(): name for name in ("main", "release/v1", "refs/pr/1")
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        found = re.fullmatch(
            r"(?:/api/models)?/(?:org/)?(\w+)(?:/(tree|revision|resolve)/([^/]+)(?:/(.*))?)?", path
        )
        name, kind, asked, file = (
            found[1],
            found[2],
            unquote(found[3] or "main"),
            unquote(found[4] or ""),
        )
        commit = next((c for c, revision in REVISIONS.items() if asked in (c, revision)), None)
        if name not in ("model", "gated") or commit is None:
            return self.reply(
                404, {"X-Error-Code": "RevisionNotFound" if commit is None else "RepoNotFound"}
            )
        if kind == "tree":
            listed = [
                {"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in FILES.items()
            ]
            return self.reply(200, {}, json.dumps(listed).encode())
        if kind != "resolve":
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": n} for n in FILES]}
            return self.reply(200, {}, json.dumps(about).encode())
        if name == "gated":
            return self.reply(
                401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Please ask for access."}
            )
        tag = hashlib.sha1(FILES[file]).hexdigest()
        headers, content = {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, FILES[file]
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            headers["Content-Range"] = f"bytes {asked[1]}-{asked[2]}/{len(content)}"
            return self.reply(206, headers, content[int(asked[1]) : int(asked[2]) + 1])
        return self.reply(200, headers, content)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in [name for name in os.environ if re.search("proxy|^hf_", name, re.IGNORECASE)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.chdir(tmp_path)
    yield
    server.shutdown()
    server.server_close()


def cached(tmp_path):
    [snapshot] = tmp_path.glob("home/hub/*/snapshots/*")
    return REVISIONS[snapshot.name], {
        n for n, content in tree(snapshot).items() if content is not None
    }


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        ("org/model", "main"),
        ("model", "main"),
        ("models/org/model@refs/pr/1", "refs/pr/1"),
        ("org/model@release%2Fv1/model.safetensors.index.json", "release/v1"),
    ],
)
def test_what_a_loader_needs_is_fetched_and_no_more(address, revision, tmp_path):
    said = cli("convert", f"hf://{address}", "-o", "out").stderr
    assert cached(tmp_path) == (revision, set(WANTED))
    assert sorted(load(tmp_path / "out")) == ["a", "b"]
    assert (tmp_path / "out/additional_chat_templates/tools.jinja").read_text() == "tools"
    assert ("head.safetensors" in said) != address.endswith(".json")


def test_a_recipes_revision_may_have_a_slash_and_its_base_another_spelling(tmp_path):
    (tmp_path / "r.yml").write_text(
        "merge_method: linear\nbase_model: hf://org/model@release%2Fv1\nparameters: {weight: 1}\n"
        "models: [{model: {model: {path: org/model, revision: release/v1}}}]"
    )
    assert (
        "linear of hf://org/model@release%2Fv1\n" in cli("merge", "r.yml", "o", "--dry-run").stdout
    )
    cli("merge", "r.yml", "o")
    assert cached(tmp_path)[0] == "release/v1"


def test_offline_the_cache_serves_whatever_another_library_fetched(monkeypatch):
    fetch = "import sys, huggingface_hub as h; h.snapshot_download('org/model', allow_patterns=sys.argv[1:])"
    assert python(fetch, "config.json", "model*", "mtp*").returncode == 0
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert json.loads(cli("inspect", "hf://org/model", "--json").stdout)
    assert "offline" in cli("inspect", "hf://org/gated", ok=False).stderr


@pytest.mark.parametrize(
    ("address", "explanation"),
    [
        ("org/gated", "Please ask for access"),
        ("org/absent", "Repository Not Found"),
        ("org/model@absent", "Revision Not Found"),
        ("org/model/absent.safetensors", "not among the repository's files"),
        ("org/model@", "Empty revision"),
    ],
)
def test_a_failure_comes_with_the_hubs_explanation(address, explanation):
    assert explanation in cli("inspect", f"hf://{address}", ok=False).stderr


def test_streaming_and_inspecting_leave_nothing_in_the_cache(tmp_path):
    assert "2 tensors" in cli("inspect", "hf://org/model").stdout
    cli("convert", "hf://org/model", "-o", "out", "--dry-run")
    cli("convert", "hf://org/model@refs/pr/1", "-o", "streamed", "--io", "stream")
    assert not [*tmp_path.glob("home/hub/*/snapshots/*/*")]
    cli("convert", "hf://org/model@refs/pr/1", "-o", "cached")
    assert tree(tmp_path / "streamed") == tree(tmp_path / "cached")
