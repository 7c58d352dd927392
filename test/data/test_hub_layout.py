"""A dataset in the layout that `push_to_hub` writes, as a directory and through a mock of the Hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants

import rlmods
from rlmods import InputError, load_rows
from rlmods.collectors import Examples

REPO_ID = "me/feedback"
COMMIT = "0" * 40
CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: data/train-*
  - split: test
    path: data/test-*
- config_name: hard
  data_files:
  - split: train
    path: hard/train-*
  - split: train_prefs
    path: hard/train_prefs-*
---
# Feedback
"""
SHARD_COUNTS = {"data/train": 2, "data/test": 1, "hard/train": 1, "hard/train_prefs": 1}


def build_rows(prefix, shard_indices=None):
    return [
        {"prompt": [{"role": "user", "content": f"{prefix} {index}"}], "completion": f"{label}", "label": label}
        for index in shard_indices or range(SHARD_COUNTS[prefix])
        for label in (True, False)
    ]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("feedback")
    (directory / "README.md").write_text(CARD)
    for prefix, count in SHARD_COUNTS.items():
        (directory / prefix).parent.mkdir(exist_ok=True)
        for index in range(count):
            table = pa.Table.from_pylist(build_rows(prefix, [index]))
            pq.write_table(table, directory / f"{prefix}-{index:05}-of-{count:05}.parquet")
    return directory


class HubHandler(BaseHTTPRequestHandler):
    """Serves `self.server.repository` as `REPO_ID`."""

    def get_response(self):
        """Return the status, the headers and the body."""
        root = self.server.repository
        path = unquote(urlsplit(self.path).path)
        if REPO_ID not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        match path.partition(REPO_ID)[2].strip("/").split("/"):
            case ["resolve", _, *names] if root.joinpath(*names).is_file():
                content = root.joinpath(*names).read_bytes()
                return 200, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content
            case [""] | ["revision", _]:
                names = [{"rfilename": str(file.relative_to(root))} for file in root.rglob("*.*")]
                response = {"id": REPO_ID, "sha": COMMIT, "siblings": names}
            case ["tree", _, *names] if root.joinpath(*names).is_dir():
                pattern = "**/*" if "recursive=true" in self.path.lower() else "*"
                response = list(map(self.describe_file, root.joinpath(*names).glob(pattern)))
            case _:
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {}, json.dumps(response).encode()

    def describe_file(self, file):
        name = str(file.relative_to(self.server.repository))
        return {
            "type": "file" if file.is_file() else "directory",
            "path": name,
            "size": file.stat().st_size,
            "oid": "0",
        }

    def send_hub_response(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, content = self.get_response()
        if status == 200 and (byte_range := self.headers.get("Range")):
            start, end = map(int, byte_range.removeprefix("bytes=").split("-"))
            status, content = 206, content[start : end + 1]
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content if self.command != "HEAD" else b"")

    do_GET = do_HEAD = do_POST = send_hub_response

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub_name(repository, monkeypatch, tmp_path):
    """Start the mock. Name resolution fails for any other address, and no stored token or cache is read."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.repository = repository
    url = f"http://127.0.0.1:{server.server_port}"
    resolve_address = socket.getaddrinfo
    other_hosts = []

    def resolve_mock_address(host, port, *arguments, **options):
        if (host, port) != server.server_address:
            other_hosts.append(host)
            raise socket.gaierror(host)
        return resolve_address(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_address)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "token")}
    settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}"}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}).items():
        monkeypatch.setattr(constants, name, value)
    for name, value in {"HF_ENDPOINT": url, "HF_DATASETS_CACHE": tmp_path / "cache", "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(datasets.config, name, value)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)  # The default.
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # The mock has no dataset viewer.
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield REPO_ID
    server.shutdown()
    server.server_close()
    HfFileSystem.clear_instance_cache()
    assert not other_hosts


@pytest.fixture(params=["directory", "hub"])
def name(request, repository, hub_name):
    return str(repository) if request.param == "directory" else hub_name


def test_each_subset_and_split_is_read_in_the_order_of_its_shards(name):
    assert list(load_rows(name)) == build_rows("data/train")
    assert list(load_rows(f"{name}:hard@train_prefs")) == build_rows("hard/train_prefs")
    assert list(load_rows(f"{name}@train[1:3]")) == build_rows("data/train")[1:3]
    assert list(Examples(f"{name}:hard", streaming=True)) == build_rows("hard/train")


@pytest.mark.parametrize(("suffix", "cause"), [("@dev", "dev.*train.*test"), (":easy", "easy.*default.*hard")])
def test_an_unknown_subset_or_split_lists_the_available_ones(name, suffix, cause):
    with pytest.raises(InputError, match=cause):
        load_rows(name + suffix)


def test_a_run_trains_on_one_split_and_evaluates_on_another(name, model_dir):
    trainer = rlmods.train(model_dir, name, eval_dataset=f"{name}@test", recipe="kto", progress=False)
    assert trainer.metrics[-1]["rows"] == 4 and trainer.metrics[0]["eval/loss"] == 0.5


def test_an_unknown_repository_is_an_input_error(hub_name):
    with pytest.raises(InputError, match="me/absent"):
        load_rows("me/absent")
