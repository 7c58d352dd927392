"""An HTTP server that exposes a reward model to `RemoteReward`."""

import json
import socket
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlmods.chat.history import History
from rlmods.envs.rewards.model_reward import ModelReward
from rlmods.utils.concurrency import AsyncBatcher
from rlmods.utils.errors import InputError, require_extra
from rlmods.utils.terminal import sanitize_text

with require_extra("serve"):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import JSONResponse
    from starlette.routing import Route

MAX_BODY_BYTES = 4 * 2**20
MAX_TEXTS = 4096


def create_reward_app(reward: ModelReward) -> Starlette:
    """Return an app that scores a POST to any path. Concurrent requests are scored in one batch."""
    batcher = AsyncBatcher(reward.score_encoded)
    # A transcript lacks the roles that a chat template needs, and does not mark where the steps start.
    needs_chats = reward.classifier.tokenizer.chat_template or reward.classifier.model_type == "step_classifier"
    extra_fields = {"wants_chats": True} if needs_chats else {}

    async def handle_request(request: Request) -> JSONResponse:
        body = await _read_body(request)
        if body is None:
            return JSONResponse({"error": f"A request may have at most {MAX_BODY_BYTES:,} bytes."}, 413)
        contents = _parse_contents(body)
        if contents is None:
            return JSONResponse({"error": 'Post JSON of the form {"query": ["text", ...]}.'}, 400)
        if len(contents) > MAX_TEXTS:
            return JSONResponse({"error": f"A request may have at most {MAX_TEXTS:,} texts."}, 413)
        try:  # Only encoded sequences enter the batch, so an invalid chat fails only its own request.
            sequences = [reward.encode(content) for content in contents]
        except Exception as error:
            message = sanitize_text(f"The reward model cannot encode a chat: {error}")
            warnings.warn(message, stacklevel=1)
            return JSONResponse({"error": message}, 400)
        return JSONResponse({"rewards": await batcher(sequences), **extra_fields})

    return Starlette(routes=[Route("/{path:path}", handle_request, methods=["POST"])])


def serve_reward(model: str, host: str = "127.0.0.1", port: int = 8000, **options: Any) -> None:
    """Serve `ModelReward(model, **options)` until interrupted. Port 0 selects a free port."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}") from error
    with listener:
        reward = ModelReward(model, **options)
        address = f"[{host}]" if is_ipv6 else host
        print(f"Serving {model} at http://{address}:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(create_reward_app(reward), log_level="warning")).run([listener])


async def _read_body(request: Request) -> bytearray | None:
    """Return the body, or None as soon as it exceeds `MAX_BODY_BYTES`."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            return None
    return body


def _parse_contents(body: bytearray) -> Sequence[History | str] | None:
    """Return the request's `chats` if it has them, and otherwise its `query`. Return None if it is malformed."""
    try:
        request = json.loads(body)
        texts = request["query"]
        "".join(texts)  # Raises TypeError for an item that is not a string.
        json.dumps(request, ensure_ascii=False).encode()  # Raises ValueError for a lone surrogate.
        if "chats" not in request:
            return texts if isinstance(texts, list) else None
        chats = request["chats"]
        if len(chats) != len(texts) or not all(_is_text_only(chat["messages"]) for chat in chats):
            return None
        return [History(list(chat["messages"]), chat["tools"]) for chat in chats]
    except ValueError, TypeError, KeyError, RecursionError, InputError:
        return None


def _is_text_only(messages: Iterable[Mapping[str, object]]) -> bool:
    """Return whether no message has an image, whose path would make the server open a file."""
    return all(
        isinstance(message["content"], str) and not any("image" in key for key in message) for message in messages
    )
