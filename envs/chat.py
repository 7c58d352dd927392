"""The chat environment, which turns data rows into episodes and applies transforms to them."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tensordict import TensorDict

from rlmods.chat.format import get_chat_format
from rlmods.chat.history import History
from rlmods.core.sampler import Sampler, Sampling, start_episode
from rlmods.core.turn_sampler import check_generation
from rlmods.data.checksum import compute_checksum, verify_checksum
from rlmods.data.columns import Columns
from rlmods.data.loading import materialize_rows
from rlmods.data.row import Row, get_chat_template_kwargs, get_system_prompt, get_tools
from rlmods.data.sources import DataSource, describe_source
from rlmods.data.unknown_tokens import UNKNOWN_TOKEN_POLICIES, get_unknown_text_finder
from rlmods.data.unused_columns import build_unused_column_error
from rlmods.envs.episode_runner import EpisodeLimits, EpisodeRunner, score_group
from rlmods.envs.failures import DEFAULT_MAX_FAILURE_RATE, FailurePolicy
from rlmods.envs.group_prompts import tokenize_prompts
from rlmods.envs.prompt_length import OVERLONG_POLICIES, PromptLimiter
from rlmods.envs.prompt_order import PromptOrder, Shuffled
from rlmods.envs.prompts import check_prompt_tokens, row_error_context, validate_prompt_rows
from rlmods.envs.rewards.invalid_references import (
    INVALID_REFERENCE_POLICIES,
    find_invalid_references,
    report_invalid_references,
)
from rlmods.envs.rewards.timeouts import DEFAULT_REWARD_TIMEOUT, use_reward_timeout
from rlmods.envs.tools.row_tools import get_tool_schemas
from rlmods.envs.tools.transform import Tools
from rlmods.envs.transform import Transform
from rlmods.utils.concurrency import gather
from rlmods.utils.errors import InputError, check_at_least, check_choice
from rlmods.utils.interfaces import check_renamed_members

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatEnv:
    """An environment whose episodes start from the `prompt` column of a dataset.

    An episode continues for as long as a transform appends a message after each completion. The data needs no
    `prompt` column if a transform has "history" in its `out_keys`, and appends the first message in `on_reset`.

    Args:
        data: Any source that `load_rows` accepts. The constructor validates every row.
        transforms: Rewards, tools and other transforms. Their hooks run in this order.
        columns: Maps standard column names to those of the data, such as `{"prompt": "question"}`.
        system_prompt: Prepended to every chat that has no system message.
        chat_template_kwargs: Variables for the chat template. A row's column of that name overrides them.
        order: Selects the rows. Defaults to `Shuffled()`.
        max_prompt_tokens: Maximum prompt length. Defaults to the context length minus `max_new_tokens`, and to at
            least half of the context length.
        overlong: The policy for a longer prompt: "error", "drop" or "truncate".
        unknown_tokens: The policy for a prompt with text that the tokenizer cannot encode: "error", "drop" or "keep".
        invalid_references: The policy for a row whose reference answer cannot be graded: "error" or "drop".
        max_turns: Maximum number of completions per episode. An episode that needs more ends as truncated.
        max_tokens: Maximum context length of an episode, including the prompt. It also truncates the episode.
        max_seconds: Maximum total time that an episode waits for its transforms, excluding sampling. It also
            truncates the episode.
        episode_timeout: The same time as `max_seconds`, but an episode that exceeds it fails.
        failure_reward: The return of an episode that crashes or times out after the policy has acted, unless a lower
            return has occurred. Defaults to 1 below the minimum of 0 and all returns so far.
        max_failure_rate: A collector raises `EpisodeError` if a larger fraction of the recent episodes has failed.
        reward_timeout: Seconds within which each reward must score a group, or it raises `RewardError`. None
            disables the timeout.

    Example:
        >>> from rlmods.collectors import Collector
        >>> from rlmods.envs import ChatEnv, Reward
        >>> from rlmods.testing import ScriptedSampler
        >>> def exact_match(completions, answer):
        ...     return [completion == expected for completion, expected in zip(completions, answer)]
        >>> env = ChatEnv([{"prompt": "What is 2 + 2?", "answer": "4"}], [Reward(exact_match)])
        >>> (batch,) = Collector(env, ScriptedSampler(["4", "5"]), group_size=2)
        >>> batch["reward"].tolist()
        [1.0, 0.0]
    """

    uses_prompt_column: ClassVar[bool] = True
    """False in a subclass whose episodes create their own prompts. `prompt` is then an ordinary column of `info`."""

    _checksum: int | None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        check_renamed_members(cls, play="run_group", prompt_limit="get_prompt_limit")

    def __init__(
        self,
        data: DataSource,
        transforms: Sequence[Transform] = (),
        *,
        columns: Columns | None = None,
        system_prompt: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        order: PromptOrder | None = None,
        max_prompt_tokens: int | None = None,
        overlong: str = "error",
        unknown_tokens: str = "error",
        invalid_references: str = "error",
        max_turns: int = 16,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
        episode_timeout: float | None = None,
        failure_reward: float | None = None,
        max_failure_rate: float = DEFAULT_MAX_FAILURE_RATE,
        reward_timeout: float | None = DEFAULT_REWARD_TIMEOUT,
    ) -> None:
        check_choice("overlong", overlong, OVERLONG_POLICIES)
        check_choice("unknown_tokens", unknown_tokens, UNKNOWN_TOKEN_POLICIES)
        check_choice("invalid_references", invalid_references, INVALID_REFERENCE_POLICIES)
        check_at_least(1, max_prompt_tokens=max_prompt_tokens)
        check_at_least(0.001, reward_timeout=reward_timeout)
        self.system_prompt = system_prompt
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self.order = order or Shuffled()
        self.max_prompt_tokens = max_prompt_tokens
        self.overlong = overlong
        self.unknown_tokens = unknown_tokens
        self.invalid_references = invalid_references
        self.limits = EpisodeLimits(max_turns, max_tokens, max_seconds, episode_timeout)
        self.failure_policy = FailurePolicy(failure_reward, max_failure_rate)
        self.reward_timeout = reward_timeout
        self._load_data(data, columns, transforms)
        self._set_transforms(transforms)

    def __len__(self) -> int:
        return len(self.rows)

    def with_transforms(self, transforms: Sequence[Transform]) -> Self:
        """Return a copy with the same data and settings, and with `transforms` instead of the current ones."""
        env = copy(self)
        env._set_transforms(transforms)
        return env

    def with_data(self, data: DataSource, columns: Columns | None = None) -> Self:
        """Return a copy with the same settings, other `data`, a new `Shuffled` order and no transforms."""
        env = copy(self)
        env._load_data(data, columns or self.columns, self.transforms)
        env.order = Shuffled()
        env.transforms = []
        return env

    def get_history(self, prompt_id: int) -> History:
        """Return the initial chat of the row with index `prompt_id`, before any transform has run."""
        return self._build_history(self.rows[prompt_id])

    def get_prompt_limit(self, context_length: int | None, max_new_tokens: int) -> int | None:
        """Return the maximum prompt length in tokens for a model's `context_length`, or None if there is no limit."""
        context_limit = self.limits.get_context_limit(context_length)
        if not context_limit:
            return self.max_prompt_tokens
        default_limit = context_limit - min(max_new_tokens, context_limit // 2)
        return min(self.max_prompt_tokens or default_limit, context_limit - 1)

    def check_unused_columns(self) -> None:
        """Raise `InputError` for a column that looks like a part of the prompt, if no transform uses it."""
        for name, prompt_id in self._unused_columns.items():
            if not any(transform.uses_column(name) for transform in self.transforms):
                with row_error_context(self._source_name, prompt_id):
                    raise build_unused_column_error(name, self.rows[prompt_id], self.columns)

    def check_unknown_tokens(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Apply `unknown_tokens` to the prompts that `tokenizer` cannot encode: raise, or warn with their count."""
        if self._has_prompts:
            check_prompt_tokens(
                self.rows, self._source_name, self._list_prompt_contents, tokenizer, self.unknown_tokens
            )

    def check_chat_format(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Run the self-check of the tokenizer's format, and check that its template reads `chat_template_kwargs`."""
        chat_format = get_chat_format(tokenizer)
        uses_tools = any(isinstance(transform, Tools) for transform in self.transforms)
        chat_format.check_round_trip(uses_tools=uses_tools)
        chat_format.check_template_kwargs(self.chat_template_kwargs)
        for prompt_id, row in enumerate(self.rows):
            if "chat_template_kwargs" in row:
                with row_error_context(self._source_name, prompt_id):
                    chat_format.check_template_kwargs(get_chat_template_kwargs(row))
            if "tools" in row and self.uses_prompt_column and not uses_tools:
                with row_error_context(self._source_name, prompt_id):
                    if get_tool_schemas(row) != get_tools(row):
                        raise InputError("The column 'tools' has tool names, but no tools are defined. Set tools=.")

    def check_lengths(self, sampler: Sampler, sampling: Sampling) -> None:
        """Run all checks of the prompts before sampling. Text that transforms add is measured later, in `reset`."""
        self.check_unused_columns()
        self.check_chat_format(sampler.tokenizer)
        check_generation(sampler, sampling)
        self.check_unknown_tokens(sampler.tokenizer)
        if self._has_prompts:
            self._build_limiter(sampler, sampling).check_rows(self.rows, self._source_name, self._build_history)

    def create_episode(self, row: TensorDict, sampler: Sampler) -> EpisodeRunner:
        """Return the runner of the episode whose initial state is `row`. Override this to run episodes differently."""
        return EpisodeRunner(row, self.transforms, sampler, self.limits)

    async def reset(
        self, sampler: Sampler, sampling: Sampling, prompt_id: int, group_id: int, size: int, cleanup: AsyncExitStack
    ) -> tuple[list[EpisodeRunner], bool]:
        """Create `size` episodes for the row `prompt_id`, run the `on_reset` hooks, and tokenize the prompts.

        The episodes' resources are registered on `cleanup`, which releases them if `run_group` is never called.

        Returns:
            The episodes, or an empty list if the prompt is dropped, and whether the prompt is overlong.
        """
        data_row = self.rows[prompt_id]
        if prompt_id in self._invalid_reference_causes or self._is_dropped_for_unknown_text(data_row, sampler):
            return [], False
        episodes = []
        for episode_id in range(group_id * size, (group_id + 1) * size):
            row = start_episode(self._build_history(data_row), sampling, prompt_id, group_id, episode_id)
            row.set_non_tensor("info", deepcopy(self._get_info(data_row)))
            row.set_non_tensor("prompt", data_row["prompt"] if self._has_prompts else "")
            episode = self.create_episode(row, sampler)
            cleanup.push_async_exit(episode.resources)
            episodes.append(episode)
        await gather(episode.reset() for episode in episodes)
        if not self.uses_prompt_column:
            return episodes, False
        with row_error_context(self._source_name, prompt_id):
            is_overlong = tokenize_prompts(episodes, self._build_limiter(sampler, sampling))
        return [] if is_overlong and self.overlong == "drop" else episodes, is_overlong

    async def run_group(self, sampling: Sampling, episodes: Sequence[EpisodeRunner]) -> list[TensorDict]:
        """Run the `episodes` from `reset` to completion, score them, and return their rows."""
        await gather(episode.run(sampling) for episode in episodes)
        prompt_id = int(episodes[0].row["prompt_id"])
        with row_error_context(self._source_name, prompt_id), use_reward_timeout(self.reward_timeout):
            await score_group(self.transforms, [episode.row for episode in episodes])
        return [row for episode in episodes for row in episode.get_rows()]

    def get_checksum(self) -> int:
        """Return the CRC-32 of the rows, which is computed once."""
        self._checksum = self._checksum or compute_checksum(self.rows)
        return self._checksum

    def state_dict(self) -> dict[str, Any]:
        """Return the checksum of the data, and the states of the prompt order and the transforms."""
        transform_states = [transform.state_dict() for transform in self.transforms]
        return {"data": self.get_checksum(), "order": self.order.state_dict(), "transforms": transform_states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state`. Raise `InputError` if the data or the number of transforms has changed."""
        if "tasks" in state:
            raise InputError(f"This run was saved with the tasks {list(state['tasks'])}, but now has none.")
        verify_checksum(state["data"], self.get_checksum(), self._source_name, self.columns)
        if len(state["transforms"]) != len(self.transforms):
            raise InputError(
                f"This run was saved with {len(state['transforms'])} transforms, not {len(self.transforms)}."
            )
        self.order.load_state_dict(state["order"])
        for transform, transform_state in zip(self.transforms, state["transforms"], strict=True):
            transform.load_state_dict(transform_state)

    def _load_data(self, data: DataSource, columns: Columns | None, transforms: Sequence[Transform]) -> None:
        self.rows = materialize_rows(data, columns)
        self.columns = columns
        self._source_name = describe_source(data)
        self._checksum = None
        self._invalid_reference_causes: dict[int, str] = {}
        self._has_prompts = self.uses_prompt_column and (
            not _writes_history(transforms) or any("prompt" in row for row in self.rows)
        )
        self._unused_columns: dict[str, int] = {}
        if self._has_prompts:
            self._unused_columns = validate_prompt_rows(self.rows, self._source_name, columns, self._build_history)

    def _set_transforms(self, transforms: Sequence[Transform]) -> None:
        """Store `transforms`, and validate every data row with each of them."""
        if self.uses_prompt_column and not (self._has_prompts or _writes_history(transforms)):
            raise InputError(f"{self._source_name} has no 'prompt' column, and no transform writes the first message.")
        self.transforms = list(transforms)
        self.main_reward: str | None = None
        """The name of the reward that measures correctness, which pass@k reads."""
        causes: dict[int, str] = {}
        written_columns: Row = {}  # Those that earlier transforms write during an episode, with `...` as the value.
        for transform in self.transforms:
            if not isinstance(transform, Transform):
                raise InputError(f"{transform!r} is not a Transform object. Wrap a reward function in Reward(...).")
            infos = (self._get_info(row) | written_columns for row in self.rows)
            causes |= find_invalid_references(infos, self._source_name, transform.check_row)
            written_columns |= {key[1]: ... for key in transform.out_keys if key[0] == "info"}
        report_invalid_references(causes, len(self), self._source_name, self.invalid_references)
        self._invalid_reference_causes = causes

    def _get_info(self, row: Row) -> Row:
        """Return a copy of `row` without the column from which the initial chat is built."""
        info = row.copy()
        if self._has_prompts:
            del info["prompt"]
        return info

    def _build_history(self, row: Row) -> History:
        if not self.uses_prompt_column:
            return History((), None, self.chat_template_kwargs | get_chat_template_kwargs(row))
        messages = row["prompt"] if self._has_prompts else ()
        history = History(messages, get_tool_schemas(row), get_chat_template_kwargs(row))
        history = history.with_default_template_kwargs(self.chat_template_kwargs)
        return history.with_system_prompt(get_system_prompt(row, self.system_prompt))

    def _list_prompt_contents(self, row: Row) -> list[History | str]:
        """Return the texts of `_build_history(row)`, without the cost of building it for a text prompt."""
        if isinstance(row["prompt"], str):
            return [get_system_prompt(row, self.system_prompt) or "", row["prompt"]]
        return [self._build_history(row)]

    def _is_dropped_for_unknown_text(self, row: Row, sampler: Sampler) -> bool:
        if self.unknown_tokens != "drop":
            return False
        return bool(get_unknown_text_finder(sampler.tokenizer).find([self._build_history(row)]))

    def _build_limiter(self, sampler: Sampler, sampling: Sampling) -> PromptLimiter:
        limit = self.get_prompt_limit(sampler.context_length, sampling.max_new_tokens)
        return PromptLimiter(sampler.tokenizer, limit, self.overlong)


def _writes_history(transforms: Sequence[Transform]) -> bool:
    return any(isinstance(transform, Transform) and "history" in transform.out_keys for transform in transforms)
