"""An MLP policy and critic for control tasks."""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import linear

from rlmods.core.batch_module import BatchModule
from rlmods.core.running_moments import RunningMoments
from rlmods.utils.errors import InputError
from rlmods.utils.format_versions import ACTOR_CRITIC_FORMAT, check_format

_WEIGHTS_FILE = "policy.safetensors"
_OBSERVATION_CLIP = 10  # In standard deviations.


class ActorCritic(BatchModule):
    """An actor and a critic, each an MLP with tanh activations.

    It reads `observations` and `actions`, and writes `log_probs` and `values`.

    Args:
        observation_size: The length of a flattened observation.
        action_size: The length of a flattened action.
        choices: For discrete actions, the number of values of each action dimension. None selects Gaussian actions.
        bounds: The lower and the upper bounds of the action dimensions, as in `GymEnv.bounds`. The network's actions
            are scaled to [-1, 1], or are indices from 0, and `act` maps them to these bounds.
        hidden: The sizes of the actor's hidden layers.
        critic_hidden: The sizes of the critic's hidden layers. Defaults to `hidden`.
        normalize: Standardize observations by the running mean and standard deviation that `observe` updates.
        entropy: Also write `entropy`.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rlmods import ActorCritic
        >>> policy = ActorCritic(observation_size=4, action_size=1, choices=[2])
        >>> observations = torch.zeros(3, 4)
        >>> batch = TensorDict({"observations": observations, "actions": policy.act(observations)}, [3])
        >>> policy(batch)["log_probs"].exp().detach()
        tensor([0.5000, 0.5000, 0.5000])
    """

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        choices: Sequence[int] | None = None,
        bounds: Sequence[Sequence[float]] | None = None,
        *,
        hidden: Sequence[int] = (64, 64),
        critic_hidden: Sequence[int] | None = None,
        normalize: bool = True,
        entropy: bool = False,
    ) -> None:
        out_keys = ["log_probs", "values", "entropy"] if entropy else ["log_probs", "values"]
        super().__init__(["observations", "actions"], out_keys)
        self.settings = {
            "observation_size": observation_size,
            "action_size": action_size,
            "choices": choices,
            "bounds": bounds,
            "hidden": hidden,
            "critic_hidden": critic_hidden,
            "normalize": normalize,
        }
        # Maps the network's actions, which batches store, to the environment's.
        self.to_env_actions = _make_action_transform(np.array(bounds), bool(choices)) if bounds else np.asarray
        self.moments = RunningMoments(observation_size) if normalize else None
        self.distribution = _Categorical(choices) if choices else _Gaussian(action_size)
        self.actor = _FlatMLP([observation_size, *hidden, self.distribution.input_size], output_gain=0.01)
        self.critic = _FlatMLP([observation_size, *(critic_hidden or hidden), 1], output_gain=1.0)

    def forward(self, batch: TensorDict) -> TensorDict:
        """Write the `out_keys` to `batch`, and return it."""
        normalize = self._make_normalizer()
        observations = normalize(self.read(batch, "observations"))
        actor_output = self.actor(observations)
        log_probs = self.distribution.compute_log_probs(actor_output, self.read(batch, "actions"))
        batch.set(self.resolve_key("log_probs"), log_probs)
        if self.resolve_key("entropy") in self.out_keys:
            batch.set(self.resolve_key("entropy"), self.distribution.compute_entropy(actor_output))
        return batch.set(self.resolve_key("values"), self.critic(observations).squeeze(-1))

    def act(self, observations: ArrayLike | Tensor, noise: Tensor | None = None) -> Tensor:
        """Return actions, [..., action_size], in the environment's units, for `observations`, [..., observation_size].

        They are the mode of the action distribution, or a sample if `noise` is a result of `sample_noise`.
        """
        select_actions = self.make_action_fn()
        return torch.from_numpy(self.to_env_actions(select_actions(observations, noise).numpy()))

    def make_action_fn(self) -> Callable[[ArrayLike | Tensor, Tensor | None], Tensor]:
        """Return a function like `act` for a rollout. It looks the weights up once, and returns unscaled actions."""
        layers = self.actor.split_layers(self.actor.weights.detach())
        normalize = self._make_normalizer()
        select_from_output = self.distribution.select_actions

        def select_actions(observations: ArrayLike | Tensor, noise: Tensor | None) -> Tensor:
            inputs = normalize(torch.as_tensor(observations, dtype=torch.float32))
            return select_from_output(_apply_layers(layers, inputs), noise)

        return select_actions

    @torch.no_grad()
    def sample_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Sample the exploration noise for observations of shape [*shape, observation_size], ahead of a rollout."""
        return self.distribution.sample_noise(shape, generator)

    def observe(self, observations: Tensor) -> None:
        """Update the running mean and standard deviation of the observations, if `normalize` is set."""
        if self.moments:
            self.moments.observe(observations)

    def save_pretrained(self, folder: str | Path) -> None:
        """Save the weights and the constructor arguments to `policy.safetensors` in the directory `folder`."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        metadata = {"format": str(ACTOR_CRITIC_FORMAT), "settings": json.dumps(self.settings)}
        save_file(self.state_dict(), Path(folder, _WEIGHTS_FILE), metadata)

    @classmethod
    def from_pretrained(cls, folder: str | Path) -> Self:
        """Load the policy that `save_pretrained` wrote to the directory `folder`."""
        path = Path(folder, _WEIGHTS_FILE)
        if not path.is_file():
            raise InputError(f"{folder} contains no {_WEIGHTS_FILE}. For a run, pass its `model` subdirectory.")
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        check_format(path, metadata["format"], str(ACTOR_CRITIC_FORMAT))
        policy = cls(**json.loads(metadata["settings"]))
        policy.load_state_dict(load_file(path))
        return policy

    def _make_normalizer(self) -> Callable[[Tensor], Tensor]:
        if self.moments is None:
            return lambda observations: observations
        mean, std = self.moments.mean, self.moments.deviation
        return lambda observations: (observations - mean).div_(std).clamp_(-_OBSERVATION_CLIP, _OBSERVATION_CLIP)


def _make_action_transform(bounds: np.ndarray, is_discrete: bool) -> Callable[[np.ndarray], np.ndarray]:
    """Return the map from network actions to `bounds`, [2, action_size]. Unbounded dimensions are not scaled."""
    if is_discrete:
        return partial(np.add, bounds[0])
    low, high = np.where(np.isfinite(bounds).all(0), bounds, [[-1], [1]]).astype(np.float32)
    return partial(_scale_actions, (high + low) / 2, (high - low) / 2, *bounds.astype(np.float32))


def _scale_actions(
    offset: np.ndarray, scale: np.ndarray, low: np.ndarray, high: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    return np.minimum(np.maximum(offset + scale * actions, low), high)


class _FlatMLP(nn.Module):
    """An MLP whose layers are views of one parameter. At these sizes, the optimizer's per-tensor overhead dominates."""

    def __init__(self, sizes: Sequence[int], output_gain: float) -> None:
        super().__init__()
        self._shapes = [shape for fan_in, fan_out in pairwise(sizes) for shape in ((fan_out, fan_in), (fan_out,))]
        self.weights = nn.Parameter(torch.zeros(sum(map(math.prod, self._shapes))))
        *hidden_layers, (output_weight, _) = self.split_layers(self.weights.detach())
        for weight, _ in hidden_layers:
            nn.init.orthogonal_(weight, math.sqrt(2))
        nn.init.orthogonal_(output_weight, output_gain)

    def split_layers(self, weights: Tensor) -> list[tuple[Tensor, ...]]:
        """Return each layer's weight and bias as views of the flat tensor `weights`."""
        chunks = weights.split(list(map(math.prod, self._shapes)))
        return list(batched(map(Tensor.view, chunks, self._shapes, strict=True), 2, strict=True))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _apply_layers(self.split_layers(self.weights), inputs.reshape(-1, inputs.shape[-1]))
        return outputs.view(*inputs.shape[:-1], -1)


def _apply_layers(layers: Sequence[tuple[Tensor, ...]], inputs: Tensor) -> Tensor:
    for layer in layers[:-1]:
        inputs = linear(inputs, *layer).tanh_()
    return linear(inputs, *layers[-1])


class _Gaussian(nn.Module):
    """A diagonal Gaussian with a learned, state-independent standard deviation."""

    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.input_size = action_size
        self.log_std = nn.Parameter(torch.zeros(action_size))

    def sample_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        return torch.randn(*shape, self.input_size, generator=generator) * self.log_std.exp()

    def select_actions(self, mean: Tensor, noise: Tensor | None) -> Tensor:
        return mean if noise is None else mean + noise

    def compute_log_probs(self, mean: Tensor, actions: Tensor) -> Tensor:
        squared_distance = ((actions - mean) / self.log_std.exp()).square().sum(-1)
        return torch.sub(-self.input_size * math.log(2 * math.pi) / 2 - self.log_std.sum(), squared_distance, alpha=0.5)

    def compute_entropy(self, mean: Tensor) -> Tensor:
        return (self.log_std.sum() + self.input_size * (1 + math.log(2 * math.pi)) / 2).expand(mean.shape[:-1])


class _Categorical(nn.Module):
    """One categorical distribution per action dimension. The logits are padded to the largest number of choices."""

    padding_mask: Tensor
    """[action_size, max choices]: an additive mask of the padded logits."""

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        is_padding = torch.arange(max(choices)) >= torch.tensor(choices)[:, None]
        self.register_buffer("padding_mask", -1e9 * is_padding, persistent=False)
        self.input_size = self.padding_mask.numel()

    def sample_noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Sample Gumbel noise."""
        exponential = torch.empty(*shape, *self.padding_mask.shape).exponential_(generator=generator)
        return -exponential.clamp(min=1e-30).log()

    def select_actions(self, actor_output: Tensor, noise: Tensor | None) -> Tensor:
        logits = self._compute_logits(actor_output)
        return (logits if noise is None else logits + noise).argmax(-1)

    def compute_log_probs(self, actor_output: Tensor, actions: Tensor) -> Tensor:
        return self._compute_logits(actor_output).log_softmax(-1).gather(-1, actions.unsqueeze(-1)).sum((-2, -1))

    def compute_entropy(self, actor_output: Tensor) -> Tensor:
        log_probs = self._compute_logits(actor_output).log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum((-2, -1))

    def _compute_logits(self, actor_output: Tensor) -> Tensor:
        return actor_output.unflatten(-1, self.padding_mask.shape) + self.padding_mask
