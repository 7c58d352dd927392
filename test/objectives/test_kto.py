import math
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from trl import KTOTrainer
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

from rlmods import InputError, Learner, make_batch
from rlmods.core.batch import stack_objects
from rlmods.objectives import KTOLoss, SFTLoss
from rlmods.testing import check_loss, random_batch, tiny_model, tiny_policy

PROMPTS = [[5, 6, 7], [8, 9], [10, 11, 12, 13], [14], [15, 16]]
COMPLETIONS = [[20, 21], [22, 23, 24, 25], [26], [27, 28, 29], [30, 31]]
LABELS = [True, False, False, True, True]
WEIGHTS = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}


class TRLModel(torch.nn.Module):
    """Gives a model the output of TRL's fused head."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels, **_):
        logits = self.model(input_ids=input_ids, attention_mask=attention_mask).logits[:, :-1]
        log_probs = -torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="none")
        return SimpleNamespace(log_probs=log_probs, entropy=log_probs, mean_logits=log_probs)


def compute_trl_loss(model, reference, loss_type):
    """Return TRL's loss and its KL baseline."""
    trainer = SimpleNamespace(**WEIGHTS, loss_type=loss_type, calculate_KL=loss_type == "kto", _tp_size=1)
    vars(trainer).update(model=model.train(), ref_model=TRLModel(reference), accelerator=Accelerator(cpu=True))
    vars(trainer).update(aux_loss_enabled=False, precompute_ref_logps=False, _total_train_tokens=0)
    trainer.args = SimpleNamespace(gradient_checkpointing_kwargs=None)
    trainer._metrics = {"train": defaultdict(list)}
    trainer._compute_kl_logps = partial(KTOTrainer._compute_kl_logps, trainer)
    examples = [
        {
            "prompt_ids": prompt,
            "completion_ids": completion,
            "label": label,
            "KL_completion_ids": COMPLETIONS[index - 1],
        }
        for index, (prompt, completion, label) in enumerate(zip(PROMPTS, COMPLETIONS, LABELS, strict=True))
    ]
    loss = KTOTrainer._compute_loss(trainer, TRLModel(model), DataCollatorForUnpairedPreference(0)(examples), False)
    return loss, trainer._metrics["train"]["kl"][0]


@pytest.mark.parametrize(
    ("loss_type", "seeds", "micro_batch_tokens"),
    [
        ("kto", (0, 1), 1000),
        ("kto", (0, 1), 1),
        ("kto", (1, 0), 1000),
        ("kto", (1, 0), 1),
        ("apo_zero_unpaired", (0, 1), 1),
    ],
)
def test_a_step_matches_trl(loss_type, seeds, micro_batch_tokens):
    """Exchanging the policy and the reference negates the KL estimate, so exactly one order clamps it to 0."""
    model, reference = (tiny_model(seed=seed) for seed in seeds)
    expected_loss, expected_kl = compute_trl_loss(model, reference, loss_type)
    expected_weights = [
        weight.detach() - gradient
        for weight, gradient in zip(
            model.parameters(), torch.autograd.grad(expected_loss, list(model.parameters())), strict=True
        )
    ]
    policy = tiny_policy(seed=seeds[0])
    learner = Learner(
        policy,
        KTOLoss(**WEIGHTS, kl_baseline=loss_type == "kto"),
        partial(torch.optim.SGD, lr=1),
        reference=tiny_policy(seed=seeds[1]),
        max_grad_norm=None,
        micro_batch_tokens=micro_batch_tokens,
    )
    metrics = learner.step(learner.score(make_batch(PROMPTS, COMPLETIONS, reward=list(map(float, LABELS)))))
    assert (metrics["loss"], metrics.get("kl", 0)) == pytest.approx((expected_loss.item(), expected_kl), abs=1e-5)
    torch.testing.assert_close(list(policy.model.parameters()), expected_weights)


def capture_mismatched_rows(batch, context_length=None):
    """Return the batch for which `KTOLoss` requests log-ratios, or None."""
    requests = []

    def compute_log_ratios(rows):
        requests.append(rows)
        return torch.ones(rows["tokens"].shape)

    KTOLoss().write_auxiliary_scores(batch, compute_log_ratios, context_length)
    return requests[0] if requests else None


def list_tokens(batch, mask_key="attention_mask"):
    return [row["tokens"][row[mask_key]].tolist() for row in batch.unbind(0)]


def test_a_completion_is_never_mismatched_with_a_copy_of_its_prompt():
    rows = capture_mismatched_rows(make_batch([[1], [1], [2, 3], [2, 3]], [[4], [5], [6], [7, 8]]))
    assert list_tokens(rows) == [[2, 3, 4], [2, 3, 5], [1, 6], [1, 7, 8]]
    assert list_tokens(rows, "action_mask") == [[4], [5], [6], [7, 8]]


def test_the_baseline_of_a_single_prompt_is_0():
    batch = make_batch(
        [[1], [1]], [[2], [3]], reward=[1.0, 0], log_probs=[[0, -1.0]] * 2, ref_log_probs=[[0, -1.0]] * 2
    )
    assert capture_mismatched_rows(batch) is None
    assert KTOLoss()(batch).select("kl", "loss").to_dict() == {"kl": 0, "loss": 0.5}


def test_mismatched_rows_fit_the_context():
    rows = capture_mismatched_rows(make_batch([[1], [2, 3, 4]], [[5, 6, 7], [8]]), context_length=4)
    assert list_tokens(rows) == [[2, 3, 4, 5], [1, 8]]


def test_images_and_earlier_turns_belong_to_the_prompt():
    images = [(SimpleNamespace(digest=digest),) for digest in "ab"]
    batch = make_batch([[1], [1]], [[2, 3, 4], [2, 3, 5]]).set("images", stack_objects(images))
    batch["action_mask"][:, 2] = False
    rows = capture_mismatched_rows(batch)
    assert list_tokens(rows) == [[1, 2, 3, 4], [1, 2, 3, 5]] and list_tokens(rows, "action_mask") == [[4], [5]]
    assert rows["images"][0][0].digest == "b"


def test_mismatched_rows_do_not_enter_the_reference_cache():
    learner = Learner(tiny_policy(), KTOLoss() + SFTLoss(), torch.optim.SGD, cache_reference=True)
    batch = learner.score(make_batch(PROMPTS, COMPLETIONS, reward=[1.0] * 5))
    assert len(learner.state_dict()["reference"]["lengths"]) == 5
    assert batch["mismatched_log_ratio"].abs().max() < 1e-5


def test_the_loss_satisfies_the_contract_with_missing_rewards_and_several_rows_per_episode():
    batch = random_batch(3, 4)
    batch["episode_id"] = torch.arange(12) // 2
    batch["reward"] = torch.tensor([1, 0, math.nan, 1, -1, 1]).repeat_interleave(2)
    batch["mismatched_log_ratio"] = torch.linspace(-1, 2, 12)
    check_loss(KTOLoss(**WEIGHTS), batch)
    torch.testing.assert_close(KTOLoss()(batch).to_dict(), KTOLoss()(batch[~batch["reward"].isnan()]).to_dict())


def test_an_unscored_batch_names_the_missing_step():
    with pytest.raises(InputError, match=r"mismatched_log_ratio.*learner\.score"):
        KTOLoss()(random_batch().exclude("mismatched_log_ratio"))
