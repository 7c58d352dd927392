"""KTO, a loss on completions that are each labeled desirable or undesirable."""

import torch
from tensordict import TensorDict
from torch import Tensor

from rlmods.core.batch import Episodes, Key, make_batch
from rlmods.objectives.advantages import read_episode_returns
from rlmods.objectives.loss import LogRatioFunction, Loss
from rlmods.objectives.preference import check_beta, compute_accuracy
from rlmods.objectives.reducers import masked_row_sum
from rlmods.utils.errors import check_at_least
from rlmods.utils.prefixes import unpad_rows

_PROMPT_KEYS = ("images", "temperature")
"""The optional inputs of the model that a mismatched row takes from the row of its prompt."""


class KTOLoss(Loss):
    """Kahneman-Tversky optimization: a mean over episodes, each of which is desirable if its return is above 0.

    With `r`, the sum of `log_probs - ref_log_probs` over an episode's action tokens, the loss is
    `desirable_weight * sigmoid(beta * (z - r))` or `undesirable_weight * sigmoid(beta * (r - z))`.

    The baseline `z` estimates the KL divergence to the reference policy. It is the mean log-ratio of the completions
    after the prompts of other rows, over the whole optimizer step, and at least 0. `learner.score` writes its terms to
    `mismatched_log_ratio` [B]. If all rows have the same prompt, `z` is 0.

    Args:
        beta: Strength of the implicit KL penalty to the reference policy.
        desirable_weight: Weight of the desirable episodes.
        undesirable_weight: Weight of the undesirable episodes.
        kl_baseline: False sets `z` to 0, as unpaired APO-zero does, which saves two forward passes per step.

    Example:
        >>> from rlmods import make_batch
        >>> from rlmods.objectives import KTOLoss
        >>> batch = make_batch([[1], [2]], [[3], [4]], reward=[1.0, 0], log_probs=[[0, -1.0]] * 2)
        >>> batch["ref_log_probs"] = batch["log_probs"]
        >>> KTOLoss(kl_baseline=False)(batch)["loss"].item()  # sigmoid(0), since the policy equals the reference.
        0.5
    """

    name = "kto"

    def __init__(
        self,
        *,
        beta: float = 0.1,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        kl_baseline: bool = True,
    ) -> None:
        check_beta(beta)
        check_at_least(0, desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)
        super().__init__(["log_probs", "ref_log_probs", "action_mask", "reward"], ["episode_id", "token_rewards"])
        if kl_baseline:
            self.declare_keys(["mismatched_log_ratio"], ["tokens", "attention_mask", *_PROMPT_KEYS])
        self.beta = beta
        self.desirable_weight = desirable_weight
        self.undesirable_weight = undesirable_weight
        self.kl_baseline = kl_baseline

    @property
    def together(self) -> Key:  # type: ignore[override]
        """The rows of an episode must be in one micro-batch."""
        return self.resolve_key("episode_id")

    def write_auxiliary_scores(
        self, batch: TensorDict, compute_log_ratios: LogRatioFunction, context_length: int | None
    ) -> None:
        """Write `mismatched_log_ratio`, which is NaN if no row has another prompt."""
        if not self.kl_baseline:
            return
        log_ratios = torch.full((len(batch),), torch.nan, device=self.read(batch, "tokens").device)
        rows = self._build_mismatched_rows(batch, context_length)
        if rows is not None:
            log_ratios = masked_row_sum(compute_log_ratios(rows), self.read(rows, "action_mask")).to(log_ratios.device)
        batch.set(self.resolve_key("mismatched_log_ratio"), log_ratios)

    def counts(self, batch: TensorDict) -> TensorDict:
        episodes, returns = read_episode_returns(self, batch)
        counts = TensorDict(desirable=(returns > 0).sum(), undesirable=(returns <= 0).sum())
        if self.kl_baseline:  # The learner sums these too, so all micro-batches and ranks get the same baseline.
            log_ratios = episodes.sum(self.read(batch, "mismatched_log_ratio").detach().double())
            log_ratios = log_ratios.where(~returns.isnan(), torch.nan)
            counts.update({"mismatched_sum": log_ratios.nansum(), "mismatched": (~log_ratios.isnan()).sum()})
        return counts

    def get_active_rows(self, batch: TensorDict) -> Tensor:
        episodes, returns = read_episode_returns(self, batch)
        return ~returns.isnan()[episodes.episode_index]

    def compute(self, batch: TensorDict, totals: TensorDict) -> dict[str, Tensor]:
        episodes, returns = read_episode_returns(self, batch)
        is_valid = ~returns.isnan()
        is_desirable = returns[is_valid] > 0
        scores = self.beta * self._sum_log_ratios(batch, episodes)[is_valid]
        baseline = 0.0
        if self.kl_baseline:
            baseline = max(float(totals["mismatched_sum"] / totals["mismatched"].clamp(min=1)), 0.0)
        margins = torch.where(is_desirable, 1, -1) * (scores - self.beta * baseline)
        weights = torch.where(is_desirable, self.desirable_weight, self.undesirable_weight)

        values = {"loss": weights * (-margins).sigmoid(), "accuracy": compute_accuracy(margins.detach())}
        if self.kl_baseline:
            values["kl"] = torch.full_like(scores, baseline)
        episode_count = (totals["desirable"] + totals["undesirable"]).clamp(min=1)
        result = {name: value.sum() / episode_count for name, value in values.items()}
        if totals["desirable"]:
            result["score/chosen"] = scores.detach()[is_desirable].sum() / totals["desirable"]
        if totals["undesirable"]:
            result["score/rejected"] = scores.detach()[~is_desirable].sum() / totals["undesirable"]
        if totals["desirable"] and totals["undesirable"]:
            result["margin"] = result["score/chosen"] - result["score/rejected"]
        return result

    def _sum_log_ratios(self, batch: TensorDict, episodes: Episodes) -> Tensor:
        token_log_ratios = self.read(batch, "log_probs").float() - self.read(batch, "ref_log_probs").detach()
        return episodes.sum(masked_row_sum(token_log_ratios, self.read(batch, "action_mask").bool()))

    def _build_mismatched_rows(self, batch: TensorDict, context_length: int | None) -> TensorDict | None:
        """Return each row's completion after the next distinct prompt of `batch`, or None if there is only one.

        The completion is the last run of action tokens, so the images of a chat all belong to the prompt. Rows that
        share a prompt share their new prompt too, which is therefore computed once.
        """
        action_mask = self.read(batch, "action_mask").bool()
        is_run_start = action_mask & ~torch.nn.functional.pad(action_mask[:, :-1], (1, 0))
        is_prompt = is_run_start.cumsum(1) < is_run_start.sum(1, keepdim=True).clamp(min=1)
        tokens = self.read(batch, "tokens")
        prompts = unpad_rows(tokens, self.read(batch, "attention_mask").bool() & is_prompt)
        completions = unpad_rows(tokens, action_mask & ~is_prompt)

        images = self.read_optional(batch, "images")
        images_by_row = [()] * len(batch) if images is None else images.tolist()
        prompt_keys = [
            (prompt.tobytes(), *(image.digest for image in row_images or ()))
            for prompt, row_images in zip(prompts, images_by_row, strict=True)
        ]
        row_by_prompt = {key: row_index for row_index, key in enumerate(prompt_keys)}
        if len(row_by_prompt) < 2:
            return None
        distinct_rows = list(row_by_prompt.values())
        next_row_by_prompt = dict(zip(row_by_prompt, distinct_rows[1:] + distinct_rows[:1], strict=True))
        prompt_rows = [next_row_by_prompt[key] for key in prompt_keys]

        # The rows of an encoder-decoder model may be longer than its context, which each of its stacks has in full.
        max_length = max(context_length, tokens.shape[1]) if context_length else 2 * tokens.shape[1]
        rows = make_batch(
            [prompts[index].tolist() for index in prompt_rows],
            [
                completion[: max_length - len(prompts[index])].tolist()
                for completion, index in zip(completions, prompt_rows, strict=True)
            ],
        )
        prompt_inputs = batch.select(*map(self.resolve_key, _PROMPT_KEYS), strict=False)
        return self.remap_keys(rows).update(prompt_inputs[prompt_rows])
