"""Heads that estimate returns: PPO's critic, and ILQL's V and Q functions."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from rlmods.kernels.log_probs import get_reference_head
from rlmods.models.base import ModelWrapper
from rlmods.models.heads import HeadInputs, HiddenHead
from rlmods.utils.errors import check_at_least, check_fraction


class ValueHead(HiddenHead):
    """A linear critic on the model's last hidden states. It is initialized to zero.

    Args:
        hidden_size: The size of the hidden states, which is `policy.hidden_size`.

    Example:
        >>> from rlmods import ValueHead, make_batch
        >>> from rlmods.testing import tiny_policy
        >>> policy = tiny_policy()
        >>> policy.add_head("values", ValueHead(policy.hidden_size))
        >>> batch = policy(make_batch([[5, 6]], [[7, 8]]), request=["values"])
        >>> batch["values"].tolist()
        [[0.0, 0.0, 0.0, 0.0]]
    """

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.settings: Mapping[str, float] = {"hidden_size": hidden_size}
        self.layer = _create_zero_linear(hidden_size, 1)

    def forward(self, inputs: HeadInputs) -> Tensor:
        """Return the value of the state before each action token, [N]."""
        return self.layer(inputs.hidden.float())[:, 0]


class ILQLHeads(HiddenHead):
    """ILQL's V head, two Q heads over the vocabulary, and a target network for each Q head.

    A wrapper with these heads samples from the scores `log p + guidance * (Q - V)`. A Q value is the dot product of a
    head's output and fixed features of the token, so that it generalizes to tokens with similar embeddings.

    Args:
        hidden_size: The size of the hidden states, which is `policy.hidden_size`.
        vocabulary_size: The number of logits, which is `policy.vocabulary_size`.
        width: The size of each head's hidden layer, and the maximum number of features per token.
        target_rate: The fraction by which a target update moves the target networks towards the Q heads.
        target_every: The number of optimizer steps between target updates.
        guidance: The weight of the advantage `Q - V` in sampling.
        top_k: Sampling is restricted to this many tokens with the highest scores.

    Example:
        >>> from rlmods import ILQLHeads, make_batch
        >>> from rlmods.testing import tiny_policy
        >>> policy = tiny_policy()
        >>> policy.add_head("ilql", ILQLHeads(policy.hidden_size, policy.vocabulary_size, width=8))
        >>> batch = policy(make_batch([[5, 6]], [[7, 8, 9]]), request=["q_values"])
        >>> batch["values"].shape, batch["q_values"].shape
        (torch.Size([1, 5]), torch.Size([1, 5, 2]))
    """

    out_keys = ("values", "q_values", "target_q", "q_log_probs")
    updates: Tensor
    token_features: Tensor

    def __init__(
        self,
        hidden_size: int,
        vocabulary_size: int,
        *,
        width: int = 256,
        target_rate: float = 0.5,
        target_every: int = 5,
        guidance: float = 1.0,
        top_k: int = 20,
    ) -> None:
        check_fraction(target_rate=target_rate)
        check_at_least(1, target_every=target_every, top_k=top_k)
        super().__init__()
        self.target_rate = target_rate
        self.target_every = target_every
        self.guidance = guidance
        self.top_k = top_k
        self._sizes = {"hidden_size": hidden_size, "vocabulary_size": vocabulary_size, "width": width}
        feature_count = min(width, hidden_size, vocabulary_size) + 1
        self.v = _MLP(hidden_size, width, 1)
        self.q = nn.ModuleList(_MLP(hidden_size, width, feature_count) for _ in range(2))
        self.targets = nn.ModuleList(_TargetNetwork(head) for head in self.q)
        self.register_buffer("updates", torch.tensor(0))
        self.register_buffer("token_features", torch.zeros(vocabulary_size, feature_count))

    @property
    def settings(self) -> Mapping[str, float]:
        """The constructor arguments, which are saved with the weights."""
        return {
            **self._sizes,
            "target_rate": self.target_rate,
            "target_every": self.target_every,
            "guidance": self.guidance,
            "top_k": self.top_k,
        }

    @torch.no_grad()
    def attach(self, policy: ModelWrapper) -> None:
        """Initialize `token_features`, unless they were loaded.

        They are the whitened principal components of the output layer, and a constant 1 for the value of the state.
        """
        if self.token_features.any():
            return
        vocabulary_size, feature_count = self.token_features.shape
        component_count = feature_count - 1
        components = torch.pca_lowrank(policy.model.get_output_embeddings().weight.float(), component_count)[0]
        self.token_features.copy_(pad(components * (vocabulary_size / component_count) ** 0.5, (0, 1), value=1.0))

    def forward(self, inputs: HeadInputs) -> dict[str, Tensor]:
        """Return `values` and `target_q`, each [N], and `q_values` and `q_log_probs`, each [N, 2]."""
        state = _normalize_hidden(inputs.hidden)
        action_features = self.token_features[inputs.tokens]
        q_outputs = [head(state) for head in self.q]
        compute_log_probs = get_reference_head(state.device)
        temperature = torch.ones_like(inputs.temperature)
        q_log_probs = [
            compute_log_probs(output.float(), self.token_features, None, inputs.tokens, temperature)
            for output in q_outputs
        ]
        return {
            "values": self.v(state)[:, 0],
            "q_values": torch.stack([(output * action_features).sum(-1) for output in q_outputs], dim=-1),
            "target_q": torch.minimum(*((target(state.detach()) * action_features).sum(-1) for target in self.targets)),
            "q_log_probs": torch.stack(q_log_probs, dim=-1),
        }

    def process_logits(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """Return `log p + guidance * (Q - V)` for the `top_k` best tokens, and `-inf` for the others."""
        state = _normalize_hidden(hidden)
        q_values = torch.minimum(*(linear(target(state), self.token_features) for target in self.targets))
        scores = logits.float().log_softmax(-1) + self.guidance * (q_values - self.v(state))
        threshold = scores.topk(min(self.top_k, scores.shape[-1])).values[..., -1:]
        return scores.masked_fill(scores < threshold, -torch.inf)

    @torch.no_grad()
    def after_update(self) -> None:
        """Update the target networks on every `target_every`-th call. A learner calls this after each step."""
        self.updates += 1
        if self.updates % self.target_every == 0:
            for target_weight, weight in zip(self.targets.buffers(), self.q.parameters(), strict=True):
                target_weight.lerp_(weight, self.target_rate)


def _normalize_hidden(hidden: Tensor) -> Tensor:
    """Scale and bound `hidden`. Models differ in scale, and outlier dimensions, as in GPT-2, would dominate."""
    hidden = hidden.float()
    return (hidden / hidden.abs().mean(-1, keepdim=True).clamp(min=1e-12)).tanh()


class _BaseMLP(nn.Module):
    """Two linear layers with a ReLU. The tensor names are part of the checkpoint format."""

    inner_weight: Tensor
    inner_bias: Tensor
    weight: Tensor
    bias: Tensor

    def forward(self, state: Tensor) -> Tensor:
        return linear(linear(state, self.inner_weight, self.inner_bias).relu(), self.weight, self.bias)


class _MLP(_BaseMLP):
    def __init__(self, input_size: int, width: int, output_size: int) -> None:
        super().__init__()
        self.inner_weight, self.inner_bias = nn.Linear(input_size, width).parameters()
        self.weight, self.bias = _create_zero_linear(width, output_size).parameters()


class _TargetNetwork(_BaseMLP):
    """A copy of an `_MLP` whose weights are buffers, so that checkpoints include them and optimizers do not."""

    def __init__(self, online_network: nn.Module) -> None:
        super().__init__()
        for name, weight in online_network.named_parameters():
            self.register_buffer(name, weight.detach().clone())


def _create_zero_linear(input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer
