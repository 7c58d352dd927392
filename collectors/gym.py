"""The collector for Gymnasium control tasks."""

from collections import deque
from collections.abc import Generator, Sequence
from statistics import fmean, pstdev

import numpy as np
import torch
from tensordict import TensorDict

from rlmods.core.protocols import StateDict
from rlmods.envs import GymEnv
from rlmods.models.actor_critic import ActorCritic
from rlmods.utils.errors import InputError, check_at_least
from rlmods.utils.seeds import derive_seed

_METRICS_WINDOW_EPISODES = 20
_MAX_EVALUATION_STEPS = 100_000  # For an environment whose episodes never end.


class GymCollector:
    """An iterable that yields `horizon` transitions from each sub-environment. Episodes continue across batches.

    A row is a segment of one episode, followed by its last observation, at which `action_mask` is false. If the episode
    did not terminate, `bootstrap_mask` marks that observation, so that `GAE` bootstraps from its value.

    Args:
        env: The vectorized environment.
        policy: The policy that selects the actions.
        horizon: The number of environment steps for each batch.
        steps: The number of batches.
        seed: The seed of the resets and of the action noise.

    Attributes:
        metrics: The total of `frames`, and the mean return and length of the last 20 episodes.

    Example:
        >>> from rlmods import ActorCritic
        >>> from rlmods.collectors import GymCollector
        >>> from rlmods.envs import GymEnv
        >>> env = GymEnv("Pendulum-v1", count=2)
        >>> policy = ActorCritic(env.observation_size, env.action_size, env.choices, env.bounds)
        >>> (batch,) = GymCollector(env, policy, horizon=16, steps=1)
        >>> tuple(batch["observations"].shape), batch["action_mask"].sum(1).tolist()
        ((2, 17, 3), [16, 16])
    """

    def __init__(self, env: GymEnv, policy: ActorCritic, *, horizon: int = 128, steps: int, seed: int = 0) -> None:
        check_at_least(1, horizon=horizon, steps=steps)
        _check_bounds(policy, env)
        self.env = env
        self.policy = policy
        self.horizon = horizon
        self.total_steps = steps
        self.seed = seed
        self.metrics: dict[str, float] = {}
        self._new_observations: torch.Tensor | None = None  # Not yet included in the normalization statistics.
        self.load_state_dict({"step": 0, "frames": 0, "recent": []})

    def __iter__(self) -> Generator[TensorDict]:
        while self.step < self.total_steps:
            batch = self._collect_batch()
            self.step += 1
            yield batch

    def update_weights(self, learner: object) -> None:
        """Update the observation normalization. Until now it had to stay as it was when the actions were selected."""
        if self._new_observations is not None:
            self.policy.observe(self._new_observations)
        self._new_observations = None

    def state_dict(self) -> StateDict:
        return {"step": self.step, "frames": self.frames, "recent": list(self._recent_episodes)}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the counters and start new episodes, because an environment's state cannot be saved."""
        self.step: int = state["step"]
        self.frames: int = state["frames"]
        self._recent_episodes: deque[tuple[float, int]] = deque(state["recent"], _METRICS_WINDOW_EPISODES)
        self._observations = self.env.reset(derive_seed(self.seed, "reset", self.step) % 2**31)
        self._is_done = np.zeros(self.env.count, dtype=bool)
        self._running_totals = np.zeros((self.env.count, 2))  # The return and the length of each unfinished episode.

    @torch.no_grad()
    def _collect_batch(self) -> TensorDict:
        # `terminated` and `truncated` are aligned with the observation that ends an episode.
        shape = self.horizon + 1, self.env.count
        observations = np.empty((*shape, self.env.observation_size), dtype=np.float32)
        rewards = np.zeros(shape)
        terminated = np.zeros(shape, dtype=bool)
        truncated = np.zeros(shape, dtype=bool)
        observations[0] = self._observations
        truncated[0] = self._is_done
        actions = []
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "actions", self.step))
        with torch.inference_mode():
            select_actions = self.policy.make_action_fn()
            to_env_actions = self.policy.to_env_actions
            for time, noise in enumerate(self.policy.sample_noise((self.horizon, self.env.count), generator)):
                actions.append(select_actions(observations[time], noise).numpy())
                transition = self.env.step(to_env_actions(actions[-1]))
                observations[time + 1], rewards[time], terminated[time + 1], truncated[time + 1] = transition
        if not (np.isfinite(observations).all() and np.isfinite(rewards).all()):
            raise InputError("The environment returned an observation or a reward that is not finite.")
        is_done = terminated | truncated
        self._observations = observations[-1]
        self._is_done = is_done[-1]

        action_mask = ~is_done
        action_mask[-1] = False
        self._update_metrics(rewards, action_mask, is_done)
        batch = _split_into_rows(
            observations=observations,
            actions=np.stack([*actions, actions[-1]]),
            action_mask=action_mask,
            token_rewards=(rewards * action_mask).astype(np.float32),
            bootstrap_mask=~action_mask & ~terminated,
        )
        self._new_observations = torch.from_numpy(observations[action_mask])
        log_probs = self.policy(batch.copy())["log_probs"].where(batch["action_mask"], 0)
        return batch.update({"sample_log_probs": log_probs, "reward": torch.zeros(len(batch))})

    def _update_metrics(self, rewards: np.ndarray, action_mask: np.ndarray, is_done: np.ndarray) -> None:
        """Record the episodes that ended. Each argument has the shape [horizon + 1, env.count]."""
        totals = self._running_totals + np.stack([rewards * action_mask, action_mask], axis=-1).cumsum(0)
        finished_totals = np.zeros_like(self._running_totals)
        for time, env_index in zip(*is_done[1:].nonzero(), strict=True):
            episode_return, length = totals[time, env_index] - finished_totals[env_index]
            self._recent_episodes.append((float(episode_return), int(length)))
            finished_totals[env_index] = totals[time, env_index]
        self._running_totals = totals[-1] - finished_totals
        self.frames += int(action_mask.sum())
        self.metrics = {"frames": self.frames}
        if self._recent_episodes:
            self.metrics |= _summarize_episodes(*zip(*self._recent_episodes, strict=True))


@torch.inference_mode()
def evaluate_control(policy: ActorCritic, env: GymEnv, seed: int = 0) -> dict[str, float]:
    """Run one episode in each sub-environment with greedy actions, and return statistics of the returns and lengths."""
    _check_bounds(policy, env)
    observations = env.reset(seed)
    returns = np.zeros(env.count)
    lengths = np.zeros(env.count)
    is_running = np.ones(env.count, dtype=bool)
    while is_running.any() and lengths.max() < _MAX_EVALUATION_STEPS:
        observations, rewards, terminated, truncated = env.step(policy.act(observations).numpy())
        returns += rewards * is_running
        lengths += is_running
        is_running &= ~(terminated | truncated)
    return _summarize_episodes(returns.tolist(), lengths.tolist())


def _summarize_episodes(returns: Sequence[float], lengths: Sequence[float]) -> dict[str, float]:
    return {"reward/mean": fmean(returns), "reward/std": pstdev(returns), "episode_length": fmean(lengths)}


def _check_bounds(policy: ActorCritic, env: GymEnv) -> None:
    policy_bounds = policy.settings["bounds"]
    if policy_bounds != env.bounds:
        raise InputError(
            f"The policy has bounds={policy_bounds}, but the environment has {env.bounds}. Build it with env.bounds."
        )


def _split_into_rows(**columns: np.ndarray) -> TensorDict:
    """Convert arrays [time, env.count, ...] to padded rows, each of which ends at its first step without an action."""
    flat = {key: torch.from_numpy(column).transpose(0, 1).flatten(0, 1) for key, column in columns.items()}
    ends = (~flat["action_mask"]).nonzero()[:, 0]
    starts = torch.cat([ends.new_zeros(1), ends[:-1] + 1])
    has_actions = starts < ends
    starts = starts[has_actions]
    ends = ends[has_actions]
    indices = starts[:, None] + torch.arange(int((ends - starts).max()) + 1)
    rows = {key: column[indices.minimum(ends[:, None])] for key, column in flat.items()}
    rows["bootstrap_mask"] &= indices == ends[:, None]
    return TensorDict(rows, [len(starts)])
