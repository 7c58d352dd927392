import inspect

import pytest
import torch
from torch.nn.functional import cross_entropy

from rlmods import objectives
from rlmods.objectives import DistillationLoss, Loss, ProcessRewardLoss, SFTLoss
from rlmods.testing import check_loss, random_batch

CONCRETE_LOSSES = [
    loss_class
    for name, loss_class in inspect.getmembers(objectives, inspect.isclass)
    if issubclass(loss_class, Loss) and name not in ("Loss", "PairLoss", "SumLoss", "TokenLoss")
]


def assert_same_value_and_gradient(actual, expected, leaf):
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, leaf)] for loss in (actual, expected)))


def test_sft_is_the_cross_entropy_of_the_targets():
    batch = random_batch()
    logits = torch.randn(*batch["tokens"].shape, 259, requires_grad=True)
    mask = batch["action_mask"]
    batch["log_probs"] = logits.log_softmax(-1).gather(-1, batch["tokens"][..., None])[..., 0]
    assert_same_value_and_gradient(SFTLoss()(batch)["loss"], cross_entropy(logits[mask], batch["tokens"][mask]), logits)


@pytest.mark.parametrize("last_step_only", [False, True])
def test_the_process_loss_is_two_class_cross_entropy(last_step_only):
    batch = random_batch()
    logits = torch.randn(*batch["tokens"].shape, 2, requires_grad=True)
    mask = batch["action_mask"]
    batch["scores"] = logits[..., 1] - logits[..., 0]
    positions = (torch.arange(len(batch)), batch["attention_mask"].sum(1) - 1) if last_step_only else mask
    expected = cross_entropy(logits[positions], batch["step_labels"][positions].long())
    assert_same_value_and_gradient(ProcessRewardLoss(last_step_only=last_step_only)(batch)["loss"], expected, logits)


def test_sampled_distillation_has_the_expected_gradient_of_the_reverse_kl():
    logits = torch.randn(5, requires_grad=True)
    teacher = torch.randn(5).log_softmax(0)
    student = logits.log_softmax(0)
    expected = 0
    for token in range(5):  # Every possible sample, weighted by its probability.
        columns = {"log_probs": student, "sample_log_probs": student.detach(), "ref_log_probs": teacher}
        batch = (
            random_batch(1, 1).select("reward").update({key: row[None, token, None] for key, row in columns.items()})
        )
        loss = DistillationLoss()(batch.set("action_mask", torch.ones(1, 1, dtype=torch.bool)))["loss"]
        expected += student[token].exp().detach() * loss
    student_log_probs = logits.log_softmax(0)
    assert_same_value_and_gradient(expected, (student_log_probs.exp() * (student_log_probs - teacher)).sum(), logits)


@pytest.mark.parametrize(
    "loss",
    [*(loss_class() for loss_class in CONCRETE_LOSSES), DistillationLoss(exact=True)],
    ids=lambda loss: loss.name,
)
def test_every_loss_satisfies_the_contract_and_reads_renamed_keys(loss):
    check_loss(loss, batch := random_batch(6, 2))
    expected = loss(batch)["loss"]
    for key in list(loss.in_keys):
        loss.set_keys(**{key: f"my_{key}"})
        batch.rename_key_(key, f"my_{key}")
    assert loss(batch)["loss"] == expected
    check_loss(loss, batch)
