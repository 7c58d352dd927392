"""A custom surrogate: SAPO (arXiv 2511.20347), whose sigmoid gate replaces GRPO's clip. `recipe="sapo"` is built in."""

import torch

import rlmods
from rlmods.objectives import GRPOLoss, SequenceMean
from rlmods.testing import check_loss


def compute_soft_gate_loss(log_probs, old_log_probs, advantage, mask):
    """Return -A * sigmoid(tau * (ratio - 1)) * 4 / tau, where a larger tau damps negative advantages sooner."""
    ratio = (log_probs - old_log_probs).exp()
    tau = torch.where(advantage > 0, 1.0, 1.05)
    return -advantage * torch.sigmoid(tau * (ratio - 1)) * 4 / tau


def penalize_length(completions):
    return [-len(text) / 100 for text in completions]


loss = GRPOLoss(surrogate=compute_soft_gate_loss, reducer=SequenceMean())
check_loss(loss)

trainer = rlmods.train(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    [f"Name a {category}." for category in ["city", "fruit", "bird", "river", "sport", "tree", "metal", "planet"]],
    eval_dataset=[f"Name a {category}." for category in ["colour", "country", "fish", "flower"]],
    reward_fn=penalize_length,
    loss=loss,
    steps=5,
    passes=2,  # The ratio is 1 in the first update on a batch, so the gate needs a second one.
    prompts_per_step=4,
    group_size=6,
    max_new_tokens=16,
    eval_samples=8,
    optimizer={"lr": 2e-5},
)
before, after = (trainer.metrics[index]["eval/reward/mean"] for index in (0, -1))
print(f"Held-out reward: {before:.2f} before, {after:.2f} after {trainer.learner.version} updates")
