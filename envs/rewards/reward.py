"""The transform that turns a function into a reward."""

import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from tensordict import TensorDict

from rlmods.chat.history import History
from rlmods.envs.rewards.errors import RewardError
from rlmods.envs.rewards.timeouts import call_with_timeout
from rlmods.envs.transform import Transform
from rlmods.utils.concurrency import maybe_await, run_blocking
from rlmods.utils.errors import InputError, WorkerLost
from rlmods.utils.interfaces import check_renamed_members
from rlmods.utils.terminal import sanitize_exception

type RewardFunction = Callable[..., object]

MAX_REWARD_MAGNITUDE = 1e30
"""Sums of rewards must be finite in float32."""
EPISODE_ARGUMENTS: dict[str, Callable[[TensorDict], object]] = {
    "prompts": lambda episode: episode["history"].prompt,
    "completions": lambda episode: episode["history"].completion,
    "final_responses": lambda episode: episode["history"].final_response,
    "reasoning_traces": lambda episode: episode["history"].reasoning_trace,
    "samples": lambda episode: episode["history"].prompt + episode["history"].completion,
    "histories": lambda episode: episode["history"],
    "lengths": lambda episode: int(episode["sampled_tokens"]),
    "truncated": lambda episode: bool(episode["truncated"]),
}
"""For each built-in parameter of reward functions, the function that reads its value from an episode."""
_MESSAGE_LIST_HINT = (
    ". If the function expects lists of messages, as in TRL, wrap it in rlmods.envs.TRLReward, "
    "and write each prompt in the data as a list of messages."
)


class Reward(Transform):
    """Adds `weight` times a function's result to `reward`, and stores the result under `("rewards", name)`.

    Args:
        fn: A synchronous or async function, called once per group. Each parameter receives a list with one item per
            episode, selected by its name: `prompts`, `completions`, `final_responses`, `reasoning_traces`, `samples`,
            `histories`, `lengths`, `truncated`, `episodes` or a data column. `**kwargs` receives the others, except
            `episodes`. It returns one number per episode, or None where the reward is missing.
        weight: Multiplies the function's result.
        name: The name in metrics and under `rewards`. Defaults to the function's name.

    Example:
        >>> from rlmods.envs import Reward
        >>> def exact_match(completions, answer):
        ...     return [completion == expected for completion, expected in zip(completions, answer)]
        >>> Reward(exact_match).score(completions=["4", "5"], answer=["4", "4"])
        [1.0, 0.0]
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        check_renamed_members(cls, call="call_function")

    def __init__(self, fn: RewardFunction, *, weight: float = 1.0, name: str | None = None) -> None:
        if not callable(fn):
            raise InputError(f"A reward must be a function, not {fn!r:.100}.")
        if not math.isfinite(weight):
            raise InputError(f"A reward's weight must be finite, not {weight}.")
        self.fn = fn
        self.weight = weight
        self.name = name or _get_function_name(fn)

        # The signature of a torch module is that of its `forward`.
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
        variadic_kinds = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
        named = [parameter for parameter in parameters if parameter.kind not in variadic_kinds]
        self._parameter_names = {parameter.name for parameter in named}
        self._required_names = [parameter.name for parameter in named if parameter.default is parameter.empty]
        self._has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

        required_columns = [key for key in self._required_names if key not in [*EPISODE_ARGUMENTS, "episodes"]]
        self.in_keys = ["history", *(("info", column) for column in required_columns)]
        self.out_keys = ["reward", ("rewards", self.name)]

    def score(self, **columns: Sequence[Any]) -> list[float]:
        """Return the unweighted rewards for `columns`, without an environment. A missing reward is NaN.

        For example, `MathReward().score(completions=["So 4."], answer=["4"])`.
        """
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1 or any(isinstance(column, str) for column in columns.values()):
            raise InputError(f"The arguments of score() must be lists of equal length, but have the lengths {lengths}.")
        self._add_text_columns(columns)
        return run_blocking(self.call_function(columns, max(lengths.values())))

    async def on_group_end(self, episodes: Sequence[TensorDict]) -> None:
        columns = collect_data_columns(episodes)
        columns |= {name: list(map(read, episodes)) for name, read in EPISODE_ARGUMENTS.items() if self._accepts(name)}
        if "episodes" in self._parameter_names:
            columns["episodes"] = list(episodes)
        key = "rewards", self.get_key_name(episodes[0])
        rewards = await self.call_function(columns, len(episodes))
        for episode, reward in zip(episodes, rewards, strict=True):
            episode[key] = reward
            episode["reward"] = episode["reward"] + self.weight * reward

    def may_read(self, column: str) -> bool:
        return self._accepts(column) or "episodes" in self._parameter_names

    def uses_column(self, column: str) -> bool:
        """Require that the function declares `column` or `episodes`. `**kwargs` does not count."""
        return self.may_read(column) and not self.get_declared_columns().isdisjoint({column, "episodes"})

    def get_declared_columns(self) -> set[str]:
        return super().get_declared_columns() | self._parameter_names

    def get_key_name(self, episode: TensorDict) -> str:
        """Return this reward's key under `rewards`: its name, with a suffix if `episode` already has that key."""
        return get_unique_name(self.name, list(episode.get("rewards", {}).keys()))

    async def call_function(self, columns: Mapping[str, object], row_count: int) -> list[float]:
        """Call the function with the `columns` that it accepts, and return `row_count` validated rewards."""
        if missing_names := [name for name in self._required_names if name not in columns]:
            raise RewardError(f"{self!r} needs the arguments {missing_names}, but only {list(columns)} are available.")
        try:
            result = await self._invoke({name: column for name, column in columns.items() if self._accepts(name)})
        except RewardError, WorkerLost:  # The collector recovers from a failure of a judge's replicas.
            raise
        except Exception as error:
            raise self._wrap_error(error) from sanitize_exception(error)
        if hasattr(result, "tolist"):  # A tensor or an array.
            result = result.tolist()
        if not isinstance(result, list | tuple):
            raise RewardError(f"{self!r} must return a list of {row_count} numbers, not {result!r:.100}.")
        if len(result) != row_count:
            raise RewardError(f"{self!r} returned {len(result)} values for {row_count} completions.")
        return [self._convert_to_float(value) for value in result]

    def __repr__(self) -> str:
        return f"The reward {self.name!r}"

    def _accepts(self, name: str) -> bool:
        return name in self._parameter_names or (self._has_var_keyword and isinstance(name, str))

    def _add_text_columns(self, columns: dict[str, Sequence[Any]]) -> None:
        """Add to `columns` the arguments that an episode would derive from `prompts` and `completions`."""
        texts = columns.get("completions", columns.get("samples"))
        if not texts:
            return
        prompts = columns.get("prompts") if "completions" in columns else None
        histories = [History(prompt) for prompt in prompts or [""] * len(texts)]
        for history, text in zip(histories, texts, strict=True):
            history.append("assistant", text)
        if prompts:
            columns["prompts"] = [history.prompt for history in histories]
        columns.setdefault("samples", [history.prompt + history.completion for history in histories])
        columns.setdefault("final_responses", [history.final_response for history in histories])
        columns.setdefault("reasoning_traces", [history.reasoning_trace for history in histories])
        if "histories" in self._parameter_names:
            columns.setdefault("histories", histories)

    async def _invoke(self, arguments: Mapping[str, object]) -> object:
        return await call_with_timeout(self, partial(self.fn, **arguments))

    def _wrap_error(self, error: BaseException) -> RewardError:
        """Return a `RewardError` with the location of the outermost traceback frame in the user's code."""
        frames = traceback.extract_tb(error.__traceback__)
        internal_functions: list[Callable[..., object]] = [maybe_await, contextmanager, call_with_timeout]
        internal_files = {__file__, *map(inspect.getfile, internal_functions)}
        frame = next((frame for frame in frames if frame.filename not in internal_files), frames[-1])
        message = f"{self!r} raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
        if isinstance(error, TypeError) and str(error).startswith("string indices"):  # As in completion[0]["content"].
            message += _MESSAGE_LIST_HINT
        return RewardError(message)

    def _convert_to_float(self, value: object) -> float:
        if value is None:
            return math.nan
        if not hasattr(value, "__float__") or abs(float(value)) > MAX_REWARD_MAGNITUDE:
            raise RewardError(f"{self!r} returned {value!r:.100}. A reward is a finite number, or None if missing.")
        return float(value)


def collect_data_columns(episodes: Sequence[TensorDict]) -> dict[str, object]:
    """Return each data column as a list with one item per episode, which is None if the episode lacks the column."""
    infos = [episode["info"] for episode in episodes]
    names = dict.fromkeys(name for info in infos for name in info)
    return {name: [info.get(name) for info in infos] for name in names}


def get_unique_name(name: str, used_names: Sequence[str]) -> str:
    """Return the first of `name`, `name_2`, `name_3`, ... that is not in `used_names`."""
    candidates = (f"{name}_{suffix}" if suffix > 1 else name for suffix in count(1))
    return next(candidate for candidate in candidates if candidate not in used_names)


def _get_function_name(fn: RewardFunction) -> str:
    """Return the name of a function, of the function inside a `partial`, or of a callable object's class."""
    function = getattr(fn, "func", fn)
    return getattr(function, "__name__", type(fn).__name__).strip("<>")
