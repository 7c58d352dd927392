import asyncio
import json
import logging
import math
import pickle
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
import uvicorn

import rlmods
from rlmods import ClassifierWrapper, InputError
from rlmods.cli import main
from rlmods.cluster.actors import deserialize, serialize
from rlmods.collectors import Collector
from rlmods.envs import (
    ChatEnv,
    CodeReward,
    JudgeReward,
    MathReward,
    ModelReward,
    PythonTool,
    RemoteReward,
    RewardError,
    Tools,
)
from rlmods.envs.rewards.reward_server import create_reward_app
from rlmods.models.loading import load_classifier
from rlmods.testing import ScriptedSampler, tiny_tokenizer

SMALL_RUN_OPTIONS = {"prompts_per_step": 2, "max_new_tokens": 6, "progress": False, "output_dir": "run"}


def build_length_response(texts):
    return {"rewards": [len(text) for text in texts]}


@pytest.fixture
def server():
    """Yield a server that responds from `script`, and then with each text's length.

    An entry is a status, a `(status, headers)` pair, a delay in seconds or a body. Connections are kept alive.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            state.client_ports.append(self.client_address[1])
            texts = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("query")
            state.requests.append((texts, self.headers, time.monotonic()))
            response = state.script.pop(0) if state.script else build_length_response(texts)
            if isinstance(response, float):
                time.sleep(response)
                response = build_length_response(texts)
            response, headers = response if isinstance(response, tuple) else (response, {})
            body = json.dumps(response).encode()
            self.send_response(response if isinstance(response, int) else 200)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as state:
        state.script = []
        state.requests = []
        state.client_ports = []
        state.url = f"http://127.0.0.1:{state.server_port}/score"
        threading.Thread(target=state.serve_forever, args=[0.01]).start()
        yield state
        state.shutdown()


def test_every_built_in_transform_works_after_pickling(server, model_dir):
    server.script = [{"rewards": [3]}, {"choices": [{"message": {"content": "Score: 5"}, "finish_reason": "stop"}]}]
    transforms = [
        Tools([PythonTool()]),
        RemoteReward(server.url),
        JudgeReward(server.url, "Good?", model="judge"),
        ModelReward(ClassifierWrapper.from_pretrained(model_dir)),
        MathReward(),
        CodeReward(),
    ]
    env = ChatEnv([{"prompt": "a", "answer": 4, "tests": "assert x == 4"}], transforms)
    (batch,) = Collector(deserialize(serialize(env, "It")), ScriptedSampler("x = 4"), group_size=1)
    assert [batch["rewards", name].item() for name in ("remote", "judge", "math", "code")] == [3, 0.5, 1, 1]


def test_retry_after_sets_the_minimum_delay(server):
    server.script = [(429, {"Retry-After": "1"})]
    assert RemoteReward(server.url, backoff=0).score(completions=["a"]) == [1]
    first, second = (timestamp for *_, timestamp in server.requests)
    assert second - first >= 1


def test_requests_reuse_a_connection_but_no_cookies(server):
    server.script = [(503, {"Set-Cookie": "backend=1"})]
    reward = RemoteReward(server.url, backoff=0)
    assert reward.score(completions=["a"]) == reward.score(completions=["b"]) == [1]
    assert len(server.client_ports) == 3 and len(set(server.client_ports)) == 1
    assert not any("Cookie" in headers for _, headers, _ in server.requests)


def test_a_used_client_works_on_other_event_loops_and_after_pickling(server):
    reward = RemoteReward(server.url, template="{completion}", retries=0, headers={"X-Key": "k"})
    assert reward.score(completions=["a"]) == [1]
    assert asyncio.run(reward.score_batch(["bb"])) == asyncio.run(reward.score_batch(["cc"])) == [2]
    assert pickle.loads(pickle.dumps(reward)).score(completions=["ddd"]) == [3]
    assert server.requests[-1][1]["X-Key"] == "k"


def test_the_server_encodes_each_chat_once_and_fails_only_the_invalid_request(model_dir, monkeypatch):
    reward = ModelReward(ClassifierWrapper.from_pretrained(model_dir))
    encode = reward.encode
    encoded_prompts = []

    def encode_or_raise(history):
        encoded_prompts.append(history[0]["content"])
        if history[0]["content"] == "invalid":
            raise ValueError("The template rejects this chat.")
        return encode(history)

    async def post_concurrently(prompts):
        chats = [{"messages": [{"role": "user", "content": prompt}], "tools": None} for prompt in prompts]
        transport = httpx.ASGITransport(create_reward_app(reward))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await asyncio.gather(*(client.post("/", json={"query": [""], "chats": [chat]}) for chat in chats))

    monkeypatch.setattr(reward, "encode", encode_or_raise)
    with pytest.warns(UserWarning, match="cannot encode a chat: The template rejects"):
        responses = asyncio.run(post_concurrently(["a", "invalid", "b"]))
    assert [response.status_code for response in responses] == [200, 400, 200]
    assert sorted(encoded_prompts) == ["a", "b", "invalid"]


def test_retries_back_off(server):
    server.script = [503, 429, {"rewards": [0.7]}]
    assert RemoteReward(server.url, backoff=0.1).score(completions=["a"]) == [0.7]
    first, second, third = (timestamp for *_, timestamp in server.requests)
    assert second - first >= 0.1 and third - second >= 0.2


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (500, "returned 500"),
        (0.6, "within timeout=0.3 s"),
        ({"rewards": [1, 2]}, "2 rewards for 1"),
        ("ok", "did not respond with"),
    ],
)
def test_a_failure_is_a_missing_reward(server, response, cause):
    server.script = [response] * 2
    reward = RemoteReward(server.url, retries=1, backoff=0, timeout=0.3, batch_size=1, concurrency=1)
    with pytest.warns(UserWarning, match=f"1 rewards are missing: .*{cause}"):
        first, second = reward.score(completions=["a", "bb"])
    assert math.isnan(first) and second == 2


def test_an_authentication_error_raises_without_retries(server):
    server.script = [401]
    with pytest.raises(RewardError, match="401 Unauthorized"):
        RemoteReward(server.url).score(completions=["a"])


def test_groups_share_requests_within_the_batch_size_and_concurrency(server):
    server.script = [0.3] * 3
    reward = RemoteReward(
        server.url, template="<{prompt}|{completion}>", batch_size=5, concurrency=2, headers={"X-Key": "k"}
    )
    env = ChatEnv(["a", "bb", "ccc"], [reward])
    (batch,) = Collector(env, ScriptedSampler("{prompt}"), group_size=4)
    assert batch["reward"].tolist() == (batch["prompt_id"] + len("<a|{prompt}>")).tolist()
    texts, headers, times = zip(*server.requests, strict=True)
    assert list(map(len, texts)) == [5, 5, 2] and headers[0]["X-Key"] == "k" and times[2] - times[0] >= 0.3


def test_a_server_that_stays_down_stops_the_run_with_a_checkpoint_and_no_credentials(server, model_dir, caplog):
    caplog.set_level(logging.DEBUG)
    server.script = [0.0] + [503] * 3
    url = server.url.replace("//", "//user:secret1@") + "?key=secret2"
    options = {"reward_options": {"headers": {"X-Key": "secret3"}, "retries": 0}, "steps": 5, **SMALL_RUN_OPTIONS}
    with pytest.warns(UserWarning) as warned, pytest.raises(RewardError, match="server is down") as raised:
        rlmods.train(model_dir, ["a", "b"], recipe="online_dpo", reward_fn=url, **options)
    records = [json.loads(text) for text in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [record["reward/missing"] for record in records] == [0, 16, 16] and Path(
        "run/checkpoints/step-000003"
    ).exists()
    assert server.requests[0][1]["X-Key"] == "secret3" and server.requests[0][1]["Authorization"].startswith("Basic")

    Path("data.json").write_text('["a", "b"]')
    for args, cause in ([], "data=<list> stands for a Python object"), (["data=data.json"], "holds no credentials"):
        with pytest.raises(SystemExit, match=cause):
            main(["train", "run/config.yaml", "resume=true", *args])
    main(
        [
            "train",
            "run/config.yaml",
            "resume=true",
            "data=data.json",
            f"reward={url}",
            "reward_options.headers.X-Key=secret3",
        ]
    )
    written = [path.read_bytes().decode("latin1") for path in Path("run").rglob("*") if path.is_file()]
    assert "secret" not in str([written, caplog.text, raised.value, [warning.message for warning in warned]])
    assert Path("run/model").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "localhost:8000"}, "must have the form"),
        ({"template": "{prompt}"}, "must contain"),
        ({"headers": {"X-Key": "se\ncret"}}, "one line"),
    ],
)
def test_invalid_settings_raise(options, cause):
    with pytest.raises(InputError, match=cause):
        RemoteReward(**{"url": "http://127.0.0.1:1"} | options)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["reward=user:secret@127.0.0.1/x"], "must start with http"),
        (["reward_options.headers.Authorization=Bearer", "secret="], "Quote a value"),
        (['reward=["http://127.0.0.1:1","http://127.0.0.1:2"]', "reward_options.headers.X=secret"], "several servers"),
    ],
)
def test_option_errors_contain_no_credentials(args, cause):
    with pytest.raises(SystemExit, match=cause) as raised:
        main(["train", "model=unused", *args])
    assert "secret" not in str(raised.value)


def test_serve_reward_matches_the_local_model(model_dir):
    ClassifierWrapper.from_pretrained(model_dir).save_pretrained("scorer")
    command = [sys.executable, "-m", "rlmods", "serve-reward", "scorer", "port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            texts = {"prompts": ["Q", "", "é"], "completions": ["A", "", "✓"]}
            assert url.startswith("http://127.0.0.1:")
            assert RemoteReward(url).score(**texts) == pytest.approx(ModelReward("scorer").score(**texts), abs=1e-5)
            with httpx.Client(base_url=url, trust_env=False) as client:
                bodies = [{"query": "text"}, {"query": [1]}, [], {"query": [""] * 4097}, {"query": []}]
                assert [client.post("/", json=body).status_code for body in bodies] == [400, 400, 400, 413, 200]
                assert client.post("/any", json={"query": ["x" * 600]}).json() == {"rewards": [None]}
            trainer = rlmods.train(
                model_dir, ["a", "b"], recipe="online_dpo", reward_fn=url, steps=1, **SMALL_RUN_OPTIONS
            )
            assert trainer.metrics[0]["pairs/kept"] == 2 and trainer.metrics[0]["loss"] == pytest.approx(math.log(2))
        finally:
            process.terminate()


@pytest.mark.parametrize("per_step", [False, True])
def test_a_served_model_that_needs_the_roles_gets_them(model_dir, per_step):
    model, tokenizer = load_classifier(model_dir, per_step)
    tokenizer.chat_template = None if per_step else tiny_tokenizer().chat_template
    local = ModelReward(model, tokenizer)
    roles = {"system": "Be brief.", "user": "One?\n\nTwo?", "assistant": "a\nb"}
    chats = [rlmods.History([{"role": role, "content": text} for role, text in roles.items()])]
    server = uvicorn.Server(uvicorn.Config(create_reward_app(local), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            expected = local.score(histories=chats)
            assert RemoteReward(url).score(histories=chats) == pytest.approx(expected)
            assert RemoteReward(url, template="{chat}").score(histories=chats) != pytest.approx(expected)
            chats[0][-1]["tool_calls"] = [{"function": {"name": "f", "arguments": {"x": math.nan}}}]
            assert math.isfinite(*RemoteReward(url).score(histories=chats))
            image_chat = {"messages": [{"role": "user", "content": "", "images": ["a.png"]}], "tools": None}
            assert httpx.post(url, json={"query": [""], "chats": [image_chat]}, trust_env=False).status_code == 400
        finally:
            server.should_exit = True
            thread.join()
