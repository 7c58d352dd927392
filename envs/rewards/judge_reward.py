"""A reward from a language model that grades the episode (LLM-as-a-judge)."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from typing import NamedTuple, Unpack

import httpx
from tensordict import TensorDict

from rlmods.chat.escaping import escape_special_tokens
from rlmods.chat.history import History
from rlmods.chat.reasoning import strip_reasoning
from rlmods.core.batch import append_tokens
from rlmods.core.sampler import Sampler, Sampling, start_episode
from rlmods.envs.rewards.http_client import Body, ClientOptions, RequestError, RetryingClient
from rlmods.envs.rewards.judge_score import parse_score
from rlmods.envs.rewards.reward import Reward
from rlmods.utils.concurrency import gather
from rlmods.utils.credentials import is_url
from rlmods.utils.errors import InputError

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_BUILT_IN_PLACEHOLDERS = {"prompt", "completion", "chat", "reasoning_trace"}
_CHAT_SECTION = "\n\nThe conversation:\n<conversation>\n{chat}\n</conversation>"
_INSTRUCTION = '\n\nGive your reasons briefly. Then end with the line "Score: N", where N is from {low:g} to {high:g}.'
_DEFAULT_CONCURRENCY = 16


class _JudgeResponse(NamedTuple):
    text: str
    """The judge's full completion, or the reason why there is none."""
    final_response: str = ""
    """The text after the reasoning. It is empty if the completion was truncated."""


class JudgeReward(Reward):
    """The score that a language model gives, scaled to [0, 1]. It is missing if the final response has no score.

    The judge's completion is stored under `("reasoning", name)`, and so appears in the saved rollouts.

    Args:
        judge: A `Sampler`, a model's name or directory, or the base URL of an OpenAI-compatible server.
        rubric: The judge's instructions, with the placeholders `{prompt}`, `{completion}`, `{reasoning_trace}`,
            `{chat}` and `{<data column>}`. If it has no placeholder for the policy's output, the chat is appended.
        model: The model name to send to a server.
        scale: The minimum and the maximum score that the judge is asked for.
        max_new_tokens: Maximum length of the judge's completion.
        temperature: The judge's sampling temperature. If a server rejects 0, as those of some reasoning models do,
            its default is used.
        weight: Multiplies the scaled score.
        name: The name in metrics and under `rewards`.
        **client_options: For a URL: `concurrency` (16 requests), `headers`, `timeout`, `retries`, `backoff` and
            `max_failures`, as for `RemoteReward`.

    Example:
        >>> from rlmods.envs import JudgeReward
        >>> from rlmods.testing import ScriptedSampler
        >>> judge = ScriptedSampler("It is polite. Score: 8")
        >>> JudgeReward(judge, "Is this response polite? {completion}").score(completions=["Thank you!"])
        [0.8]
    """

    def __init__(
        self,
        judge: Sampler | str | PathLike[str],
        rubric: str,
        *,
        model: str | None = None,
        scale: tuple[float, float] = (0, 10),
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        weight: float = 1.0,
        name: str = "judge",
        **client_options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(self._score_group, weight=weight, name=name)
        self.low, self.high = scale
        if not self.low < self.high:
            raise InputError(f"A judge's scale must be (low, high) with low < high, not {scale}.")
        placeholders = set(_PLACEHOLDER.findall(rubric))
        shows_output = not placeholders.isdisjoint({"completion", "chat", "reasoning_trace"})
        self.rubric = rubric if shows_output else rubric + _CHAT_SECTION
        self.in_keys = ["history", *(("info", column) for column in placeholders - _BUILT_IN_PLACEHOLDERS)]
        self.model = model
        self._sampling = Sampling(max_new_tokens, temperature, seed=0)
        self._server_parameters: Body = {"max_completion_tokens": max_new_tokens, "temperature": temperature}
        self.judge = _load_judge(judge, model, client_options)

    async def _score_group(
        self, histories: Sequence[History], episodes: Sequence[TensorDict] = (), **columns: Sequence[object]
    ) -> list[float | None]:
        rows = [{name: column[index] for name, column in columns.items()} for index in range(len(histories))]
        if isinstance(self.judge, RetryingClient):
            query_judge = partial(self._query_server, self.judge)
        else:
            query_judge = partial(self._query_sampler, self.judge)
        responses = await gather(map(query_judge, map(self._build_prompt, histories, rows, strict=True)))
        for episode, response in zip(episodes, responses, strict=False):  # `score()` passes no episodes.
            episode.set_non_tensor(("reasoning", self.get_key_name(episode)), response.text)
        return [parse_score(response.final_response, self.low, self.high) for response in responses]

    def _build_prompt(self, history: History, row: Mapping[str, object]) -> str:
        turns = [f"{message['role']}: {History([message]).transcript}" for message in history.without_reasoning()]
        values = {
            **row,
            "prompt": history.prompt,
            "completion": history.final_response,
            "chat": "\n\n".join(turns),
            "reasoning_trace": history.reasoning_trace,
        }
        rubric = _PLACEHOLDER.sub(lambda match: str(values[match[1]]), self.rubric)
        return rubric + _INSTRUCTION.format(low=self.low, high=self.high)

    async def _query_sampler(self, sampler: Sampler, prompt: str) -> _JudgeResponse:
        history = History(escape_special_tokens(prompt, sampler.tokenizer))
        row = start_episode(history, self._sampling, 0, 0, 0)
        tokens = history.prompt_tokens(sampler.tokenizer)
        if sampler.context_length and len(tokens) >= sampler.context_length:
            return _JudgeResponse(f"[Not judged: {len(tokens)} prompt tokens exceed the judge's context length.]")
        append_tokens(row, tokens)
        await sampler.sample_turn(row, self._sampling)
        return _JudgeResponse(history.completion, "" if row["truncated"] else history.final_response)

    async def _query_server(self, client: RetryingClient, prompt: str) -> _JudgeResponse:
        request: Body = {"model": self.model, "messages": [{"role": "user", "content": prompt}]}
        parameters = self._server_parameters

        def adapt_body(_: Body, response_text: str) -> Body | None:
            nonlocal parameters
            if (adapted := _adapt_parameters(parameters, response_text)) is None:
                return None
            parameters = adapted
            return request | parameters

        response = await client.post(request | parameters, _parse_chat_completion, 1, adapt_body)
        if response is None:
            return _JudgeResponse("[Not judged: the request failed.]")
        self._server_parameters = parameters  # Later requests use only parameters that the server has accepted.
        return response


def _load_judge(
    judge: Sampler | str | PathLike[str], model: str | None, client_options: ClientOptions
) -> Sampler | RetryingClient:
    if isinstance(judge, str) and is_url(judge):
        if not model:
            raise InputError("A judge that is a URL needs model=<name>, the model name that the server expects.")
        base_url, separator, query = judge.partition("?")
        url = f"{base_url.rstrip('/').removesuffix('/chat/completions')}/chat/completions{separator}{query}"
        client_options.setdefault("concurrency", _DEFAULT_CONCURRENCY)
        return RetryingClient(url, **client_options)
    if client_options or model:
        raise InputError(f"{next(iter(client_options), 'model')} would have no effect, since the judge is not a URL.")
    if isinstance(judge, str | PathLike):
        from rlmods.inference.wrapper import TransformersWrapper

        return TransformersWrapper.from_pretrained(str(judge))
    return judge


def _adapt_parameters(parameters: Body, response_text: str) -> Body | None:
    """Return `parameters` without the one that a server's error names, or None if none can be replaced."""
    adapted = dict(parameters)
    if "temperature" in response_text.lower() and parameters.get("temperature") == 0:
        del adapted["temperature"]
    elif "max_completion_tokens" in response_text and "max_completion_tokens" in parameters:
        adapted["max_tokens"] = adapted.pop("max_completion_tokens")
    else:
        return None
    return adapted


def _parse_chat_completion(response: httpx.Response) -> _JudgeResponse:
    try:
        choice = response.json()["choices"][0]
        message = choice["message"]
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        content = message["content"] or ""
        final_response = "" if choice.get("finish_reason") == "length" else strip_reasoning(content)
        return _JudgeResponse("\n\n".join(filter(None, [reasoning, content])), final_response)
    except ValueError, TypeError, LookupError, AttributeError:
        raise RequestError("did not respond with a chat completion") from None
