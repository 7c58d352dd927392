"""Construction of rewards from built-in names, plugin references, model names and URLs."""

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import asdict
from inspect import signature
from os import PathLike
from pathlib import Path
from urllib.parse import urlsplit

from rlmods.config.options import Options
from rlmods.config.plugins import PluginLoader
from rlmods.config.task_names import split_option_name
from rlmods.config.tasks import TaskSettings
from rlmods.config.validation import create_unused_option_error
from rlmods.envs import CodeReward, FormatReward, MathReward, ModelReward, RemoteReward, Reward, Transform, TRLReward
from rlmods.envs.rewards.http_client import RetryingClient
from rlmods.utils.credentials import is_url
from rlmods.utils.errors import InputError, suggest_closest_name

_BUILTIN_REWARDS = {"math": MathReward, "code": CodeReward, "format": FormatReward}
_HEADER_PREFIX = "reward_options.headers."


class RewardBuilder:
    """Builds the rewards of a run, and records which `reward_options` they accept.

    Args:
        plugins: The loader of `file.py:name` references.
    """

    def __init__(self, plugins: PluginLoader) -> None:
        self.rewards: list[Transform] = []
        """All rewards that `build` has returned."""
        self._plugins = plugins
        self._hosts_by_header: defaultdict[str, set[str]] = defaultdict(set)
        self._accepted_names: set[str] = set()
        """The dotted names, with the prefix of their task, of the `reward_options` that a built reward accepts."""

    def build(self, settings: TaskSettings, name: str, weights: list[float] | None = None) -> list[Transform]:
        """Build the rewards in the option `name` of `settings`, which is "reward" or "eval_reward"."""
        spec = settings.options.get(name)
        items = spec if isinstance(spec, list | tuple) else [spec]
        loaded = self._plugins.load_components([self._resolve_name(item, settings) for item in items])
        if weights is None:
            weights = [1] * len(loaded)
        if len(weights) != len(loaded):
            has_trl_reward = any(isinstance(reward, TRLReward) for reward in loaded)
            hint = " To weight the functions of a TRLReward, pass its argument weights." if has_trl_reward else ""
            raise InputError(f"There are {len(weights)} reward_weights for {len(loaded)} rewards.{hint}")
        rewards = [_apply_weight(reward, weight) for reward, weight in zip(loaded, weights, strict=True)]
        self.rewards += rewards
        return rewards

    def check_options_used(self, options: Options) -> None:
        """Raise `InputError` for a value of `reward_options`, at any level of `options`, that no reward accepts."""
        for name, value in options.items():
            prefix, local_name = split_option_name(name)
            if local_name.startswith("reward_options.") and value is not None and name not in self._accepted_names:
                declared_name = prefix + ".".join(local_name.split(".")[:2])
                raise create_unused_option_error(declared_name, "no reward model or server in this run takes it")

    def _resolve_name(self, item: object, settings: TaskSettings) -> object:
        """Return a reward, a reward class or a plugin reference for a name. Return an object unchanged."""
        if not isinstance(item, str | PathLike):
            return item
        name = str(item)
        if is_url(name):
            return self._build_remote_reward(name, settings)
        if name in _BUILTIN_REWARDS or ".py:" in name:
            return _BUILTIN_REWARDS.get(name, name)
        if {"@", "?", ":"} & set(name) and not Path(name).is_dir():  # It may contain a password, so it is not quoted.
            raise InputError("A reward's URL must start with http:// or https://, and a function is file.py:function.")
        if "/" in name or Path(name).is_dir():
            return self._instantiate(ModelReward, name, settings)
        raise InputError(
            "A reward must be math, code, format, file.py:function, a URL, or a classifier's directory or owner/name, "
            f"not {name!r}.{suggest_closest_name(name, _BUILTIN_REWARDS)}"
        )

    def _build_remote_reward(self, url: str, settings: TaskSettings) -> Reward:
        for name in filter(_is_header, settings.options):
            hosts = self._hosts_by_header[settings.qualify_name(name)]
            hosts.add(urlsplit(url).netloc.rpartition("@")[2])
            if len(hosts) > 1:
                raise InputError(
                    "reward_options.headers would be sent to several servers. Pass one RemoteReward for each, or set "
                    "the headers in each task."
                )
        return self._instantiate(RemoteReward, url, settings, RetryingClient)

    def _instantiate(
        self, reward_class: Callable[..., Reward], source: str, settings: TaskSettings, *delegates: type
    ) -> Reward:
        """Pass the options that `reward_class` accepts, or forwards to the constructors of `delegates`."""
        constructors: list[Callable[..., object]] = [reward_class, *delegates]
        accepted_names = {name for target in constructors for name in signature(target).parameters}
        for name in settings.options:
            if name.startswith("reward_options.") and name.split(".")[1] in accepted_names:
                self._accepted_names.add(settings.qualify_name(name))
        # The config does not store the values of HTTP headers.
        headers = {
            name.removeprefix(_HEADER_PREFIX): value for name, value in settings.options.items() if _is_header(name)
        }
        values = asdict(settings.config.reward_options) | {"headers": headers or None, "device": settings.config.device}
        arguments = {name: value for name, value in values.items() if name in accepted_names and value is not None}
        return reward_class(source, **arguments)


def _is_header(name: str) -> bool:
    return name.startswith(_HEADER_PREFIX)


def _apply_weight(reward: Reward | TRLReward | Callable[..., object], weight: float) -> Transform:
    weighted_reward = copy(reward) if isinstance(reward, Reward | TRLReward) else Reward(reward)
    weighted_reward.weight *= weight
    return weighted_reward
