"""A reward from an HTTP server."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Unpack

import httpx

from rlmods.chat.history import History
from rlmods.envs.rewards.http_client import Body, ClientOptions, RequestError, RetryingClient
from rlmods.envs.rewards.reward import MAX_REWARD_MAGNITUDE
from rlmods.envs.rewards.text_reward import Scores, TextReward
from rlmods.utils.concurrency import gather
from rlmods.utils.errors import check_at_least


class RemoteReward(TextReward):
    """Posts `{"query": [text, ...]}` to a server, and reads `{"rewards": [number or null, ...]}`.

    Args:
        url: The server's URL, such as the one that `rlmods serve-reward` prints.
        template: The text to score, with the placeholders `{prompt}`, `{completion}` and `{chat}`. By default the
            transcript is sent, and also the messages if the server responds with `"wants_chats": true`.
        batch_size: Maximum number of texts per request.
        weight: Multiplies the score.
        name: The name in metrics and under `rewards`.
        **client_options: `concurrency` (4 requests), `headers`, `timeout` (60 seconds per attempt), `retries` (4),
            `backoff` (0.5 seconds, doubled for each retry) and `max_failures` (3 consecutive failed requests).

    Example:
        >>> import json, threading
        >>> from wsgiref.simple_server import make_server
        >>> from rlmods.envs import RemoteReward
        >>> def score_lengths(environ, start_response):
        ...     texts = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))["query"]
        ...     start_response("200 OK", [])
        ...     return [json.dumps({"rewards": [len(text) for text in texts]}).encode()]
        >>> with make_server("127.0.0.1", 0, score_lengths) as server:
        ...     threading.Thread(target=server.handle_request).start()
        ...     reward = RemoteReward(f"http://127.0.0.1:{server.server_port}", template="{completion}")
        ...     reward.score(completions=["a", "abc"])
        [1.0, 3.0]
    """

    def __init__(
        self,
        url: str,
        *,
        template: str | None = None,
        batch_size: int = 32,
        weight: float = 1.0,
        name: str = "remote",
        **client_options: Unpack[ClientOptions],
    ) -> None:
        check_at_least(1, batch_size=batch_size)
        super().__init__(template, weight, name)
        self.batch_size = batch_size
        self.endpoint = RetryingClient(url, **client_options)
        self._sends_chats = False

    async def score_batch(self, contents: Sequence[History | str]) -> Scores:
        """Score `contents` with concurrent requests. The scores of a failed request are None."""
        starts = range(0, len(contents), self.batch_size)
        results = await gather(self._request_scores(contents[start : start + self.batch_size]) for start in starts)
        return [score for scores in results for score in scores]

    async def _request_scores(self, contents: Sequence[History | str]) -> Scores:
        body: Body = {"query": [content if isinstance(content, str) else content.transcript for content in contents]}
        if self._sends_chats:
            body["chats"] = [_serialize_chat(content) for content in contents if isinstance(content, History)]
        result = await self.endpoint.post(body, partial(_parse_response, text_count=len(contents)), len(contents))
        if result is None:
            return [None] * len(contents)
        scores, wants_chats = result
        if wants_chats and not self.template and "chats" not in body:
            self._sends_chats = True
            return await self._request_scores(contents)
        return scores


def _serialize_chat(history: History) -> object:
    """Return the messages and tools as strict JSON values. Images are omitted, and NaN becomes a string."""
    messages = [{key: value for key, value in message.items() if "image" not in key} for message in history]
    return json.loads(json.dumps({"messages": messages, "tools": history.tools}, default=str), parse_constant=str)


def _parse_response(response: httpx.Response, text_count: int) -> tuple[Scores, bool]:
    """Return the scores, with None for those that are not finite, and whether the server requests the messages."""
    try:
        body = response.json()
        scores = body["rewards"]
    except ValueError, TypeError, KeyError:
        scores = None
    if not isinstance(scores, list) or not all(isinstance(score, int | float | None) for score in scores):
        raise RequestError('did not respond with {"rewards": [number, ...]}')
    if len(scores) != text_count:
        raise RequestError(f"returned {len(scores)} rewards for {text_count} texts")
    finite_scores = [score if score is not None and abs(score) < MAX_REWARD_MAGNITUDE else None for score in scores]
    return finite_scores, body.get("wants_chats") is True
