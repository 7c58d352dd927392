"""The turn loop of one episode: sample a completion, run the transforms' hooks, and enforce the limits."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from types import MethodType
from typing import Literal

from tensordict import TensorDict

from rlmods.chat.escaping import escape_special_tokens
from rlmods.core.batch import TOKEN_KEYS, append_tokens, create_empty_row, to_scalar_tensors
from rlmods.core.sampler import Sampler, Sampling
from rlmods.core.token_records import RECORD_KEYS
from rlmods.envs.failures import capture_failure, has_failed, record_failure
from rlmods.envs.hooks import EXIT_ADVICE, EpisodeResources, check_rewards
from rlmods.envs.incremental_chat import IncrementalChat
from rlmods.envs.transform import Transform
from rlmods.utils.concurrency import maybe_await
from rlmods.utils.errors import WorkerLost, check_at_least
from rlmods.utils.seeds import derive_seed
from rlmods.utils.system_exit import convert_system_exit
from rlmods.utils.timeouts import CumulativeTimeout

type Hook = Callable[[TensorDict], Awaitable[None] | None]
type HookName = Literal["on_reset", "on_start", "on_turn"]

_TRANSIENT_KEYS = ("done", "state", "resources", "tokenizer", "prompt", "version", "longest_reply")
"""The keys that transforms can read during an episode, and that the batch does not contain."""


@dataclass(frozen=True)
class EpisodeLimits:
    """The limits at which an episode is truncated, and the timeout at which it fails. `ChatEnv` documents them."""

    max_turns: int
    max_tokens: int | None
    max_seconds: float | None
    episode_timeout: float | None = None

    def __post_init__(self) -> None:
        check_at_least(1, max_turns=self.max_turns)
        check_at_least(2, max_tokens=self.max_tokens)
        check_at_least(0.001, max_seconds=self.max_seconds, episode_timeout=self.episode_timeout)

    def get_context_limit(self, context_length: int | None) -> int | None:
        """Return the minimum of `max_tokens` and the model's `context_length`, or None if neither is set."""
        return min(filter(None, [self.max_tokens, context_length]), default=None)


class EpisodeRunner:
    """Runs one episode, whose state is the unbatched TensorDict `row`.

    `run` closes `resources`. If it is never called, the creator of the runner must close them.
    """

    def __init__(
        self, row: TensorDict, transforms: Sequence[Transform], sampler: Sampler, limits: EpisodeLimits
    ) -> None:
        self.row = row
        self.resources = EpisodeResources()
        self._transforms = transforms
        self._sampler = sampler
        self._limits = limits
        self._timeout_seconds = min(filter(None, [limits.max_seconds, limits.episode_timeout]), default=None)
        self._timeout = CumulativeTimeout(self._timeout_seconds)
        self._hook_error: Exception | None = None
        self._chat = IncrementalChat(sampler)
        self._finished_segments: list[TensorDict] = []
        """The per-token tensors of each earlier context. A segment ends when the chat's earlier text changes."""
        row.update(to_scalar_tensors(reward=0.0, sampled_tokens=0, turns=0, longest_reply=0, done=False))
        row.set_non_tensor("state", {})
        row.set_non_tensor("resources", self.resources)
        row.set_non_tensor("tokenizer", sampler.tokenizer)
        row.set_non_tensor("version", sampler.version)

    async def reset(self) -> None:
        """Run the `on_reset` hooks."""
        await self._run_hooks("on_reset")
        history = self.row["history"]
        if has_failed(self.row) and all(message["role"] == "system" for message in history):
            history.append("user", "(The episode failed before it had a prompt.)")  # A row needs tokens.

    async def run(self, sampling: Sampling) -> None:
        """Run turns until the episode is done. `row` must already hold the prompt's tokens."""
        async with self._close_resources():
            await self._start_episode()
            with self._sampler.conversation(int(self.row["group_id"])) as conversation:
                while not self.row["done"]:
                    self.row["done"] = not await self._run_turn(sampling, conversation)

    def get_rows(self) -> list[TensorDict]:
        """Return one batch row per segment. Each has the episode's final reward and history."""
        check_rewards(self.row, "A transform's on_end or on_group_end")
        last_row = self.row.exclude(*_TRANSIENT_KEYS)
        return [*(last_row.exclude(*RECORD_KEYS).update(segment) for segment in self._finished_segments), last_row]

    @asynccontextmanager
    async def _close_resources(self) -> AsyncIterator[None]:
        """Close `resources` after the block. If the block succeeds, an error in a callback fails only the episode."""
        async with self.resources:
            yield
            error = self._hook_error
            with capture_failure(self.row):
                if error is None:
                    await self.resources.aclose()
                else:
                    await self.resources.__aexit__(type(error), error, error.__traceback__)

    async def _start_episode(self) -> None:
        """Run the `on_start` hooks, if any, and tokenize the prompt again."""
        if self.row["done"] or not self._find_hooks("on_start"):
            return
        await self._run_hooks("on_start")
        tokens = self.row["history"].prompt_tokens(self._sampler.tokenizer)
        if self._fits_context(len(tokens)):
            self.row.update(create_empty_row())
            append_tokens(self.row, tokens)
        else:
            record_failure(self.row, f"After on_start, the prompt exceeds the context.\nIt has {len(tokens)} tokens.")

    async def _run_turn(self, sampling: Sampling, conversation: Hashable) -> bool:
        """Sample a completion and run the `on_turn` hooks. Return whether the episode continues."""
        row = self.row
        turn = int(row["turns"]) + 1
        has_prefill = row["history"].has_prefill
        await self._sample_completion(sampling, conversation, turn)
        if not self._find_hooks("on_turn"):
            return False
        self._chat.record_completion(row["history"])
        await self._run_hooks("on_turn")
        if row["done"] or row["truncated"] or row["history"][-1]["role"] == "assistant":
            return False
        row["truncated"] = turn == self._limits.max_turns or not self._prepare_next_turn(has_prefill)
        return not row["truncated"]

    async def _sample_completion(self, sampling: Sampling, conversation: Hashable, turn: int) -> None:
        """Append a completion to `row`, and update its turn and token counters."""
        row = self.row
        prompt_length = len(row["tokens"])
        max_new_tokens = sampling.max_new_tokens
        if self._limits.max_tokens:
            max_new_tokens = min(max_new_tokens, self._limits.max_tokens - prompt_length)
        seed = derive_seed(sampling.seed or 0, int(row["prompt_id"]), int(row["episode_id"]), turn)
        turn_sampling = replace(sampling, seed=seed, max_new_tokens=max_new_tokens, conversation=conversation)
        await self._sampler.sample_turn(row, turn_sampling)
        completion_length = int(row["action_mask"].numpy()[prompt_length:].sum())
        counters = to_scalar_tensors(
            turns=turn,
            sampled_tokens=int(row["sampled_tokens"]) + completion_length,
            longest_reply=max(int(row["longest_reply"]), completion_length),
        )
        row.update(counters)

    def _find_hooks(self, name: HookName) -> list[tuple[Transform, Hook]]:
        """Return the transforms that override the hook `name`, each with its implementation."""
        default = getattr(Transform, name)
        hooks = []
        for transform in self._transforms:
            hook = getattr(transform, name)
            if not (isinstance(hook, MethodType) and hook.__func__ is default):
                hooks.append((transform, hook))
        return hooks

    async def _run_hooks(self, name: HookName) -> None:
        """Run the hooks in order. An exception fails the episode, and a time limit cancels the current hook."""
        if not (hooks := self._find_hooks(name)):
            return
        wait_traceback = None
        with capture_failure(self.row):
            async with self._timeout.measure():
                for transform, hook in hooks:
                    source = f"{transform!r}.{name}"
                    try:
                        with convert_system_exit(source, EXIT_ADVICE):
                            await maybe_await(hook(self.row))
                    except asyncio.CancelledError as error:
                        wait_traceback = error.__traceback__
                        raise
                    except Exception as error:
                        self._hook_error = error
                        raise
                    check_rewards(self.row, source)
        if self._timeout.expired or has_failed(self.row):
            check_rewards(self.row, source)  # The hook ended before its check.
        if self._timeout.expired and self._timeout_seconds == self._limits.episode_timeout:
            timeout = TimeoutError(f"{source} exceeded episode_timeout={self._timeout_seconds:g} seconds.")
            record_failure(self.row, timeout.with_traceback(wait_traceback))
        elif self._timeout.expired:
            self.row.update({"done": True, "truncated": True})

    def _prepare_next_turn(self, has_prefill: bool) -> bool:
        """Append the new messages' tokens, or start a new segment. Return False if they exceed the context limit."""
        history = self.row["history"]
        self._escape_new_messages()
        # An encoder re-reads the whole chat, and a template may render a prefill differently from a complete turn.
        if self._sampler.model_type == "causal" and not has_prefill:
            continuation = self._chat.compute_continuation(history, int(self.row["tokens"][-1]))
            if continuation is not None:
                return self._extend_segment(continuation)
        return self._start_segment(history.prompt_tokens(self._sampler.tokenizer))

    def _escape_new_messages(self) -> None:
        """Escape special tokens in the last completion and the messages after it, which may echo the model's text."""
        previous_history = self._chat.previous_history
        new_messages = self.row["history"].messages[len(previous_history) - 1 :]
        for message in [*new_messages, previous_history[-1]]:
            for key in message.keys() & {"content", "reasoning_content"}:
                message[key] = escape_special_tokens(message[key] or "", self._sampler.tokenizer)

    def _extend_segment(self, tokens: list[int]) -> bool:
        if not self._fits_context(len(self.row["tokens"]) + len(tokens)):
            return False
        append_tokens(self.row, tokens)
        return True

    def _start_segment(self, tokens: list[int]) -> bool:
        if not self._fits_context(len(tokens)):
            return False
        self._finished_segments.append(self.row.select(*TOKEN_KEYS, *RECORD_KEYS, "images", strict=False))
        self.row.exclude(*RECORD_KEYS, inplace=True).update(create_empty_row())
        append_tokens(self.row, tokens)
        return True

    def _fits_context(self, prompt_length: int) -> bool:
        """Return whether at least one token can be sampled after `prompt_length` tokens."""
        return prompt_length < (self._limits.get_context_limit(self._sampler.context_length) or math.inf)


async def score_group(transforms: Sequence[Transform], episodes: Sequence[TensorDict]) -> None:
    """Run each transform's `on_group_end`, separately on the episodes that have succeeded and those that have failed.

    The score of a failed episode is only an upper bound of its reward, so an error in computing it is ignored.
    """
    for transform in transforms:
        failed_episodes = [episode for episode in episodes if has_failed(episode) and episode["sampled_tokens"]]
        if successful_episodes := [episode for episode in episodes if not has_failed(episode)]:
            await transform.on_group_end(successful_episodes)
        if failed_episodes:
            try:
                await transform.on_group_end(failed_episodes)
            except WorkerLost:
                raise
            except Exception:
                continue
