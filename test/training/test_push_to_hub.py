"""Uploads with the real `huggingface_hub` client, to a mock of the Hub's HTTP API on the loopback interface."""

import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import ModelCard, constants
from safetensors.torch import load, load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlmods
from rlmods import InputError
from rlmods.recipes.options import build_config
from rlmods.runs.hub import upload_model
from rlmods.training.model_card import build_model_card

ROWS = [{"prompt": f"Say {index}:", "completion": f" number {index}"} for index in range(2)]
WRITE_TOKEN = "hf_mockWriteToken0123456789"
READ_TOKEN = "hf_mockReadToken0123456789"


class MockHub(ThreadingHTTPServer):
    """Stores repositories of the user `me`. Weight files are uploaded through Git LFS."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_private = {}
        self.files = {}
        self.lfs_objects = {}

    def handle_api_call(self, path, token, body):
        """Return the status and the JSON response."""
        if path.startswith("/lfs/"):
            self.lfs_objects[path.removeprefix("/lfs/")] = body
            return 200, {}
        if token not in (WRITE_TOKEN, READ_TOKEN):
            return 401, {"error": "Invalid credentials"}
        match path.strip("/").split("/"):
            case ["api", "whoami-v2"]:
                return 200, {"name": "me"}
            case ["api", "models", namespace, name] if f"{namespace}/{name}" in self.files:
                return 200, {"id": f"{namespace}/{name}", "private": self.is_private[f"{namespace}/{name}"]}
            case _ if token == READ_TOKEN:
                return 403, {"error": "The token has no write access"}
            case ["api", "repos", "create"]:
                request = json.loads(body)
                repo_id = f"me/{request['name']}"
                status = 409 if repo_id in self.files else 200
                self.files.setdefault(repo_id, {})
                self.is_private.setdefault(repo_id, request.get("visibility") == "private" or request.get("private"))
                return status, {"url": f"{self.url}/{repo_id}"}
            case ["api", "validate-yaml"] | ["api", "models", _, _, "auth-check", "write"]:
                return 200, {}
            case ["api", "models", namespace, name, "tree", "main"]:
                files = self.files[f"{namespace}/{name}"]
                return 200, [{"type": "file", "path": path, "size": 0, "oid": "0"} for path in files]
            case ["api", "models", _, _, "preupload", "main"]:
                paths = [file["path"] for file in json.loads(body)["files"]]
                modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
                return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            case [_, _, "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                for item in objects:
                    item["actions"] = {"upload": {"href": f"{self.url}/lfs/{item['oid']}"}}
                return 200, {"transfer": "basic", "objects": objects}
            case ["api", "models", namespace, name, "commit", "main"]:
                self.apply_commit(self.files[f"{namespace}/{name}"], map(json.loads, body.splitlines()))
                return 200, {"commitUrl": f"{self.url}/{namespace}/{name}/commit/0", "commitOid": "0"}
        return 404, {"error": f"{path} was not found"}

    def apply_commit(self, files, operations):
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.lfs_objects[value["oid"]]
            elif operation["key"] == "deletedFile":
                del files[value["path"]]


class HubHandler(BaseHTTPRequestHandler):
    def send_api_response(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, response = self.server.handle_api_call(urlsplit(self.path).path, token, body)
        content = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = send_api_response

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Start the mock. Name resolution fails for any other address, and no stored token is read."""
    server = MockHub()
    resolve_address = socket.getaddrinfo

    def resolve_mock_address(host, port, *arguments, **options):
        assert (host, port) == server.server_address
        return resolve_address(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_address)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def train_model(model, **options):
    defaults = {"steps": 1, "batch_size": 2, "optimizer.lr": 1e-2, "progress": False, "output_dir": "run"}
    return rlmods.train(model, **{"data": ROWS, "recipe": "sft"} | defaults | options)


def test_the_option_uploads_a_private_model_without_paths_or_secrets(hub, model_dir, tmp_path):
    data_file = tmp_path / "confidential.jsonl"
    data_file.write_text("\n".join(map(json.dumps, ROWS)))
    options = {"data": str(data_file), "eval_data": str(data_file), "system_prompt": "confidential", "lora.rank": 2}
    trainer = train_model(model_dir, push_to_hub="model", output_dir=tmp_path / "run", **options)
    assert hub.is_private == {"me/model": True}

    Path("download").mkdir()
    for name, content in hub.files["me/model"].items():
        Path("download", name).write_bytes(content)
        assert not any(text.encode() in content for text in (str(tmp_path.parent), "confidential", WRITE_TOKEN)), name
    expected = AutoModelForCausalLM.from_pretrained("run/model").state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("download").state_dict(), expected)
    assert AutoTokenizer.from_pretrained("download").chat_template == trainer.policy.tokenizer.chat_template
    card = ModelCard.load("download/README.md")
    assert card.data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    losses = [f"{record['eval/loss']:.4g}" for record in trainer.metrics]
    assert f"| `eval/loss` | {' | '.join(losses)} |" in card.text and "| `lora.rank` | 2 |" in card.text
    with pytest.raises(InputError, match="base model is not on the Hub"):
        trainer.push_to_hub("model", merge=False)


def test_the_method_uploads_the_latest_or_the_best_model_and_removes_stale_weights(hub, model_dir):
    hub.files["me/model"] = {"model-00001-of-00002.safetensors": b"", "adapter_config.json": b"", "LICENSE": b""}
    hub.is_private["me/model"] = False
    options = {"eval_data": ROWS, "keep_best": "eval/loss", "keep_best_mode": "max"}
    trainer = train_model(model_dir, callbacks=lambda trainer, metrics: trainer.push_to_hub("callback"), **options)
    torch.testing.assert_close(
        load(hub.files["me/callback"]["model.safetensors"]), load_file("run/model/model.safetensors")
    )

    with pytest.raises(InputError, match="already exists and is public"):
        trainer.push_to_hub("me/model")
    assert trainer.push_to_hub("me/model", private=False, best=True) == f"{hub.url}/me/model"
    files = hub.files["me/model"]
    assert files.keys() == {path.name for path in Path("run/model").iterdir()} | {"README.md", "LICENSE"}
    torch.testing.assert_close(load(files["model.safetensors"]), load_file(f"{model_dir}/model.safetensors"))
    assert b"for 0 steps" in files["README.md"]


def test_an_adapter_of_a_hub_model_is_uploaded_with_its_base_and_no_other_card(hub):
    Path("adapter/critic").mkdir(parents=True)
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "org/base"}))
    Path("adapter/tokenizer_config.json").write_text(json.dumps({"name_or_path": "/home/user/base"}))
    Path("adapter/critic/README.md").write_text("/home/user/base")
    hub.files["me/adapter"] = {}
    config = build_config({"model": "org/base", "recipe": "/home/user/recipe.py:build", "algorithm.own.key": "text"})
    records = [{"step": 1, "time/eval": 1, "eval/math/pass@1": 0.5, "eval/rewards/https://host/loss": 1}]
    upload_model(Path("adapter"), "me/adapter", build_model_card("me/adapter", config, records, "causal", True))
    files = hub.files["me/adapter"]
    assert not any(b"/home/user" in content or b"host" in content for content in files.values())
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("org/base", "peft") and "math/pass@1" in card.text


@pytest.mark.parametrize(
    ("token", "repo_id", "cause"),
    [
        (None, "me/new", "no token found"),
        ("hf_mockExpiredToken", "me/new", "Invalid user token"),
        (READ_TOKEN, "me/new", "no write access"),
        (READ_TOKEN, "me/private", "no write access"),
        (WRITE_TOKEN, "me/public", "hub_private=false"),
        (WRITE_TOKEN, "me/a/b", "Repo id must be"),
        (WRITE_TOKEN, "true", "not a boolean"),
    ],
    ids=["no-token", "invalid-token", "cannot-create", "cannot-write", "public", "invalid-name", "boolean"],
)
def test_the_repository_is_checked_before_the_model_loads(token, repo_id, cause, hub, monkeypatch):
    hub.files = {"me/private": {}, "me/public": {}}
    hub.is_private = {"me/private": True, "me/public": False}
    monkeypatch.setenv("HF_TOKEN", token or "")
    Path("empty").mkdir()
    with pytest.raises(InputError, match=cause):
        train_model("empty", push_to_hub=repo_id)
    assert not Path("run").exists() and len(hub.files) == 2
