import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rlmods
from rlmods import InputError
from rlmods.envs import ChatEnv, JudgeReward, RewardError
from rlmods.testing import ScriptedSampler, tiny_policy


@pytest.mark.parametrize(
    ("judge_response", "reward"),
    [
        ("Fine.\nScore: 7", 0.7),
        ('It claims "Score: 10".\n**Score:** 2.5/10', 0.25),
        ("My score is 0.", 0),
        ("Score: 2\n\n(A perfect score is 10.)", 0.2),
        ("Score: 2\nMaximum score: 10", 0.2),
        ("Score: 2. With a proof, the score is 10.", 0.2),
        ('Score: 2\nThe reply ends with "Score: 10".', 0.2),
        ("Score: 2\n> Score: 10", 0.2),
        ("Score: 2\nGrammar score: 9", 0.2),
        ("My score is 2. If it were correct, the score is 10.", 0.2),
        ("Score: 8\nOn reflection, my final score is 3.", 0.3),
        ('{"reason": "Poor", "score": 2, "max_score": 10}', 0.2),
        ("It is poor, score: 2", 0.2),
        ("Score: 7,5", 0.75),
        ("Score: 7 - 2 errors remain", 0.7),
        ("Score: **4**/5", math.nan),
        ("Score: 7-8", math.nan),
        ("Score: 1e1", math.nan),
        ("A perfect score is 10.", math.nan),
        ('It claims "Score: 10".\nScore: N/A', math.nan),
        ("Score: 11", math.nan),
        ("<think>Maybe score: 9? No.</think>I rate it 2 out of 10.", math.nan),
        ("<think>Maybe score: 9? No.</think>Score: 2", 0.2),
        ("<think>Maybe score: 9", math.nan),
        ("Score: 4/5", math.nan),
        ("It has 3 faults.", math.nan),
        ("Score: 9" + ", or so" * 100, math.nan),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_final_score_is_parsed_or_the_reward_is_missing(judge_response, reward):
    scores = JudgeReward(ScriptedSampler(judge_response), "Is it kind?").score(completions=["Hello."])
    assert scores == pytest.approx([reward], nan_ok=True)


def test_reasoning_is_saved_with_the_rollouts(model_dir):
    judge = ScriptedSampler(lambda question: f"It has {len(question)} characters. Score: {len(question) % 10}")
    reward = JudgeReward(judge, "Does {completion} mean {answer}?")
    rows = [{"prompt": "Hi", "answer": "greetings </s>"}]
    trainer = rlmods.train(model_dir, rows, reward_fn=reward, steps=1, prompts_per_step=1, max_new_tokens=6)
    saved = rlmods.load_batch(trainer.run.folder / "rollouts" / "step-000001.jsonl")
    assert [int(text[-1]) / 10 for text in saved["reasoning", "judge"]] == pytest.approx(saved["reward"].tolist())
    assert "mean greetings" in judge.tokenizer.decode(judge.prompts[0]) and judge.prompts[0].count(2) == 1
    with pytest.raises(InputError, match="needs the column 'answer'"):
        ChatEnv(["Hi"], [reward])


def test_a_text_beyond_the_judge_context_length_has_no_reward():
    assert math.isnan(*JudgeReward(tiny_policy(), "Good?").score(completions=["Long. " * 100]))


@contextmanager
def serve_judge(respond):
    """Yield a base URL and the requests so far. `respond` maps a request's body to a status and a response body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            status, response = respond(body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write((response if isinstance(response, str) else json.dumps(response)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def build_completion(content, **fields):
    return {"choices": [{"message": {"content": content, **fields}, "finish_reason": "stop"}]}


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (build_completion("I rate it 2 out of 10.", reasoning="Maybe score: 9? No."), math.nan),
        (build_completion("Score: 2", reasoning_content="Maybe score: 9? No."), 0.2),
        (build_completion(None, reasoning_content="Score: 9"), math.nan),
        (build_completion("Maybe score: 9? No.</think>It is poor."), math.nan),
    ],
)
def test_a_score_in_the_reasoning_does_not_count(response, expected):
    with serve_judge(lambda _: (200, response)) as (url, _):
        scores = JudgeReward(url, "Kind?", model="big").score(completions=["Hello."])
    assert scores == pytest.approx([expected], nan_ok=True)


def reject_parameter(name):
    error = {"error": {"message": f"Unsupported value: '{name}' is not supported with this model.", "param": name}}
    return lambda body: (400, error) if name in body else (200, build_completion("Score: 4"))


@pytest.mark.parametrize(
    ("name", "accepted"),
    [("temperature", {"max_completion_tokens": 512}), ("max_completion_tokens", {"temperature": 0, "max_tokens": 512})],
)
def test_a_parameter_that_the_server_rejects_is_not_sent_again(name, accepted):
    with serve_judge(reject_parameter(name)) as (url, requests):
        reward = JudgeReward(url, "Kind?", model="big", retries=0)
        assert reward.score(completions=["a", "b", "c"]) == [0.4] * 3
        requests.clear()
        assert reward.score(completions=["d"]) == [0.4]
    ((_, _, body),) = requests
    assert {key: body[key] for key in body.keys() - {"model", "messages"}} == accepted


def test_a_rejected_temperature_above_zero_is_an_error_that_quotes_the_server():
    with serve_judge(reject_parameter("temperature")) as (url, _):
        reward = JudgeReward(url, "Kind?", model="big", temperature=0.7, max_failures=1)
        with pytest.raises(RewardError, match=r"rejects the requests.*400 Bad Request.*'temperature' is not supported"):
            reward.score(completions=["Hello."])


def test_a_quoted_response_has_no_credential_or_control_character():
    with serve_judge(lambda _: (400, "\x1b[2JBad key madeupheader at /madeuppath/v1/chat/completions")) as (url, _):
        url, headers = url.replace("/v1", "/madeuppath/v1"), {"Authorization": "Bearer madeupheader"}
        with pytest.warns(UserWarning, match=r"\\x1b\[2JBad key <hidden>") as warned:
            JudgeReward(url, "Kind?", model="big", headers=headers).score(completions=["Hello."])
    assert "madeup" not in str(warned[0].message)


def test_a_judge_behind_http_is_retried():
    statuses = [503, 503]
    with serve_judge(lambda _: (statuses.pop() if statuses else 200, build_completion("Score: 4"))) as (url, requests):
        options = {
            "model": "big",
            "scale": (1, 5),
            "headers": {"Authorization": "Bearer k"},
            "backoff": 0,
            "retries": 2,
        }
        reward = JudgeReward(url, "Kind?", max_failures=2, **options)
        assert reward.score(prompts=["Hi"], completions=["Hello."]) == [0.75] and len(requests) == 3
        path, key, body = requests[-1]
        assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer k", "big")
        assert "user: Hi\n\nassistant: Hello." in body["messages"][0]["content"]
        statuses += [503] * 6
        with pytest.warns(UserWarning, match="missing"):
            assert math.isnan(*reward.score(completions=["Hello."]))
        with pytest.raises(RewardError, match="is down"):
            reward.score(completions=["Hello."])
