import math
import random
from copy import deepcopy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from rlmods import InputError, Learner, TransformersWrapper, make_batch
from rlmods.core.micro_batches import plan_micro_batches
from rlmods.kernels import matmul
from rlmods.learners.schedules import build_lr_scheduler
from rlmods.models.trainable import add_lora
from rlmods.objectives import ConstantLength, GRPOLoss, SequenceMean, SFTLoss, TokenLoss, TruncatedIS
from rlmods.testing import random_batch, tiny_model, tiny_policy
from rlmods.testing.strategies import batches
from rlmods.utils.prefixes import unpad_rows

SGD = partial(torch.optim.SGD, lr=1.0)
LOSSES = {
    "token_mean": GRPOLoss(),
    "sequence_mean": GRPOLoss(reducer=SequenceMean(), drop_truncated=True),
    "constant_length": GRPOLoss(reducer=ConstantLength(12), correction=TruncatedIS()),
    "sum": GRPOLoss(kl_coef=0.1, entropy_coef=0.1) + 0.1 * TokenLoss(torch.neg, reducer=SequenceMean()),
}


def copy_weights(policy):
    return [weight.detach().clone() for weight in policy.parameters()]


def record_passes(policy):
    passes = []
    policy.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0]))
    return passes


def build_unscored_batch():
    return random_batch().exclude("old_log_probs", "ref_log_probs", "log_probs")


@pytest.mark.parametrize("budget", [1, 40, None])
@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_step_has_the_gradient_of_a_direct_backward_pass(name, family, budget):
    loss = LOSSES[name]
    batch = random_batch()
    direct_model = tiny_policy(family)
    policy = tiny_policy(family)
    batch["advantage"][:4] = 0
    batch["reward"][5] = torch.nan
    expected = loss(direct_model(batch.copy(), request=loss.in_keys))
    expected["loss"].backward()
    metrics = Learner(policy, loss, SGD, max_grad_norm=None, micro_batch_tokens=budget).step(batch)
    torch.testing.assert_close(copy_weights(policy), [w - w.grad for w in direct_model.parameters()], atol=1e-5, rtol=0)
    assert all(metrics[name] == pytest.approx(value.item(), abs=1e-5) for name, value in expected.items())


def build_long_prompt_batch():
    """Return two groups with one system prompt, and a third that shares nothing."""
    system = list(range(3, 143))
    rng = random.Random(0)
    prompts = [start + rng.choices(range(3, 200), k=140) for start in (system, system, [9])]
    rows = [(prompt, rng.choices(range(3, 200), k=size)) for prompt in prompts for size in (1, 5, 9)]
    return make_batch(*zip(*rows, strict=True))


@pytest.mark.parametrize("kernel", ["onednn", "torch"])
@pytest.mark.parametrize(("family", "lora"), [("llama", False), ("llama", True), ("gpt2", False), ("mistral", False)])
def test_a_prompt_is_computed_once_across_micro_batches(family, lora, kernel, monkeypatch, compute_reference_log_probs):
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: kernel == "onednn")
    model = tiny_model(family, hidden_size=256, initializer_range=0.03)
    batch = build_long_prompt_batch()
    embedded_counts = []
    model = add_lora(model, 2) if lora else model
    direct_model = deepcopy(model).eval()
    expected = compute_reference_log_probs(direct_model, batch)
    (-expected.sum() / batch["action_mask"].sum()).backward()
    learner = Learner(
        TransformersWrapper(model),
        SFTLoss(),
        SGD,
        max_grad_norm=None,
        micro_batch_tokens=1,
        score_keys=["old_log_probs"],
    )
    torch.testing.assert_close(learner.score(batch)["old_log_probs"], expected, atol=1e-4, rtol=0)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: embedded_counts.append(inputs[0].numel()))
    learner.step(batch)
    assert sum(embedded_counts) == 140 + 2 * 139 + 140 + 3 * (1 + 5 + 9)
    expected_weights = [weight if weight.grad is None else weight - weight.grad for weight in direct_model.parameters()]
    torch.testing.assert_close(copy_weights(model), expected_weights, atol=1e-4, rtol=0)


def test_a_failed_step_leaves_no_cached_prefix():
    policy = tiny_policy()
    batch = build_long_prompt_batch()
    with pytest.raises(ZeroDivisionError):
        Learner(policy, TokenLoss(lambda _: 1 / 0), SGD, micro_batch_tokens=1).step(batch)
    for weight in policy.parameters():
        weight.data *= 2
    torch.testing.assert_close(
        policy(batch[:1])["log_probs"], TransformersWrapper(policy.model)(batch[:1])["log_probs"]
    )


def test_rows_without_advantage_are_not_run_and_a_step_of_them_still_checks_the_sampler():
    policy = tiny_policy()
    batch = random_batch()
    passes = record_passes(policy)
    learner = Learner(policy, GRPOLoss(), SGD)
    batch["advantage"][:8] = 0
    learner.step(batch)
    assert sorted(passes.pop()["episode_id"].tolist()) == [8, 9, 10, 11]
    batch["advantage"].zero_()
    metrics = learner.step(batch.set("policy_version", torch.ones_like(batch["tokens"])))
    assert metrics["grad_norm"] == 0 and metrics["mismatch"] > 0 and len(passes.pop()) == 1


@given(batches(max_rows=12), st.integers(1, 60), st.booleans())
def test_micro_batches_cover_the_rows_within_the_budget(batch, budget, shares_prefixes):
    rows = unpad_rows(batch["tokens"], batch["attention_mask"])
    plan = plan_micro_batches(rows, [[row] for row in range(len(rows))], budget, shares_prefixes, torch.device("cpu"))
    assert sorted(row for row_indices in plan for row in row_indices) == list(range(len(rows)))
    for row_indices in plan:
        distinct = len({tuple(rows[row][: end + 1]) for row in row_indices for end in range(len(rows[row]))})
        longest = max(len(rows[row]) for row in row_indices)
        assert (distinct if shares_prefixes else len(row_indices) * longest) <= max(budget, longest)


def test_micro_batches_split_between_groups_and_keep_pairs_together():
    batch = make_batch([[3] * 200, [4] * 200] * 3, [[row] * 20 for row in range(6)], pair=[0, 1, 1, 0, 2, 2])
    policy = tiny_policy()
    loss = TokenLoss(torch.neg)
    passes = record_passes(policy)
    Learner(policy, loss, SGD, micro_batch_tokens=490).step(batch)
    assert [micro_batch["tokens"][:, 0].tolist() for micro_batch in passes] == [[3] * 3, [4] * 3]
    loss.together = "pair"
    Learner(policy, loss, SGD, micro_batch_tokens=1).step(batch)
    assert sorted(micro_batch["pair"].tolist() for micro_batch in passes[2:]) == [[0, 0], [1, 1], [2, 2]]


def test_score_does_no_avoidable_work():
    policy = tiny_policy()
    passes = record_passes(policy)
    assert "old_log_probs" not in Learner(policy, GRPOLoss(), SGD).score(build_unscored_batch())
    corrected = Learner(policy, GRPOLoss(correction=TruncatedIS()), SGD)
    assert "old_log_probs" not in corrected.score(build_unscored_batch(), updates=1) and not passes
    assert corrected.step(build_unscored_batch())["ppo_kl"] == 0
    with pytest.raises(InputError, match=r"learner\.score"):  # A second step violates updates=1.
        corrected.step(build_unscored_batch())
    scored = corrected.score(build_unscored_batch())
    torch.testing.assert_close(scored["old_log_probs"], policy(build_unscored_batch())["log_probs"])
    assert not scored["old_log_probs"].requires_grad


def test_bf16_rounding_is_not_clipped_as_a_policy_change():
    learner = Learner(tiny_policy(precision="bf16"), GRPOLoss(), SGD)
    assert learner.step(learner.score(build_unscored_batch()))["clip_ratio"] == 0


@pytest.mark.parametrize("lora", [False, True])
def test_the_default_reference_is_the_initial_policy(lora):
    policy = TransformersWrapper(add_lora(tiny_model(), 2) if lora else tiny_model())
    for weight in policy.parameters():
        weight.data += 0.05 * torch.randn_like(weight)  # An adapter that is not the identity.
    start = policy(build_unscored_batch())["log_probs"].detach()
    learner = Learner(policy, GRPOLoss(kl_coef=0.1), SGD, micro_batch_tokens=30)
    assert learner.step(learner.score(build_unscored_batch()))["kl"] < 1e-8
    updated_weights = copy_weights(policy)
    torch.testing.assert_close(learner.score(build_unscored_batch())["ref_log_probs"], start)
    torch.testing.assert_close(copy_weights(policy), updated_weights, atol=0, rtol=0)
    assert learner.step(learner.score(build_unscored_batch()))["kl"] > 1e-4
    assert all("lora" in name for name in learner.state_dict()["reference"]["start"]) == lora


def test_score_uses_a_separate_reference_and_writes_score_keys():
    reference = tiny_policy("gpt2")
    keys = ["old_log_probs"]
    scored = Learner(tiny_policy(), GRPOLoss(), SGD, reference=reference, score_keys=keys).score(
        build_unscored_batch(), updates=1
    )
    torch.testing.assert_close(scored["ref_log_probs"], reference(build_unscored_batch())["log_probs"])
    assert "old_log_probs" in scored


def test_the_gradient_is_clipped_to_max_grad_norm():
    policy = tiny_policy()
    before = copy_weights(policy)
    assert Learner(policy, GRPOLoss(), SGD, max_grad_norm=0.01).step(random_batch())["grad_norm"] > 0.1
    update_norm = torch.nn.utils.get_total_norm([a - b for a, b in zip(before, copy_weights(policy), strict=True)])
    assert update_norm == pytest.approx(0.01, rel=1e-3)


def test_a_non_finite_gradient_changes_nothing():
    policy = tiny_policy()
    batch = random_batch()
    learner = Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, weight_decay=0.1))
    before = copy_weights(policy)
    with pytest.warns(UserWarning, match="not finite"):
        assert learner.step(batch.copy().set("advantage", batch["advantage"] * torch.inf))["skipped"] == 1
    torch.testing.assert_close(copy_weights(policy), before, atol=0, rtol=0)
    assert learner.version == 0 and not learner.optimizer.state and learner.step(batch)["skipped"] == 0


@pytest.mark.parametrize(
    ("decay", "rates"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 0.75, 0.5, 0.25]), ("cosine", [0.5, 1, 0.854, 0.5, 0.146])],
)
def test_schedules_give_the_expected_learning_rates(decay, rates):
    learner = Learner(tiny_policy(), GRPOLoss(), SGD, scheduler=build_lr_scheduler(decay, 1, 5))
    assert [learner.step(random_batch())["lr"] for _ in rates] == pytest.approx(rates, abs=1e-3)


def test_any_tensordict_module_trains_with_an_optimizer_instance():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.unused = torch.nn.Parameter(torch.ones(1))
    torch.nn.init.ones_(layer.weight)
    policy = TensorDictModule(layer, ["observation"], ["log_probs"])
    groups = [{"params": [layer.weight]}, {"params": [layer.unused], "weight_decay": 1}]
    learner = Learner(policy, TokenLoss(torch.positive), torch.optim.SGD(groups, lr=0.001))
    for _ in range(100):
        learner.step(TensorDict(observation=torch.ones(2, 1), action_mask=torch.ones(2, 1).bool(), batch_size=[2]))
    assert (layer.weight.item(), layer.unused.item()) == (pytest.approx(0.9, abs=1e-4), 1)
    with pytest.raises(InputError, match="rounded away"):
        Learner(policy.bfloat16(), GRPOLoss(), SGD)


def test_the_state_of_another_model_is_rejected():
    with pytest.raises(InputError, match="another model"):
        Learner(tiny_policy(), GRPOLoss(), SGD).load_state_dict(
            Learner(tiny_policy("gpt2"), GRPOLoss(), SGD).state_dict()
        )


def test_a_checkpoint_with_other_frozen_weights_is_rejected():
    first, other = (Learner(TransformersWrapper(add_lora(tiny_model(seed=n), 2)), GRPOLoss(), SGD) for n in (0, 1))
    with pytest.raises(InputError, match="frozen weights"):
        other.load_state_dict(first.state_dict())


def test_gradients_that_a_loss_takes_and_hooks_on_weights_work_as_in_plain_autograd():
    def run_step(computes_gradients):
        def compute_nll(log_probs):
            if computes_gradients:
                torch.autograd.grad(log_probs.sum(), list(model.parameters()), retain_graph=True)
            return -log_probs

        model = tiny_model(hidden_size=256, initializer_range=0.03)
        hooked = [model.lm_head.weight, model.model.layers[0].self_attn.q_proj.weight]
        before = [weight.clone() for weight in hooked]
        for weight in hooked:
            weight.register_hook(torch.zeros_like)
        metrics = Learner(TransformersWrapper(model), TokenLoss(compute_nll), SGD).step(random_batch())
        assert all(map(torch.equal, hooked, before, strict=True))
        return metrics["grad_norm"]

    assert run_step(computes_gradients=True) == pytest.approx(run_step(computes_gradients=False))


@pytest.mark.parametrize("rows", [12, 0])
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_step_with_no_action_warns_and_changes_no_weight(family, rows):
    policy = tiny_policy(family)
    batch = build_unscored_batch()[:rows]
    batch["action_mask"].zero_()
    before = copy_weights(policy)
    learner = Learner(policy, GRPOLoss(kl_coef=0.1), SGD)
    with pytest.warns(UserWarning, match="No token is left"):
        metrics = learner.step(learner.score(batch))
    assert metrics.get("loss", 0) == metrics["grad_norm"] == 0 and all(map(math.isfinite, metrics.values()))
    torch.testing.assert_close(copy_weights(policy), before, atol=0, rtol=0)


@pytest.mark.parametrize("share_prefixes", [True, False], ids=["tree", "plain"])
def test_dropout_left_padding_masked_nans_and_key_names_change_no_step(share_prefixes):
    def run_step(batch, tokens, advantage, is_training_mode):
        policy = tiny_policy("gpt2", share_prefixes=share_prefixes).set_keys(tokens=tokens)
        learner = Learner(policy, GRPOLoss(kl_coef=0.1).set_keys(advantage=advantage), SGD, micro_batch_tokens=40)
        policy.train(is_training_mode)
        return learner.step(learner.score(batch)), copy_weights(policy)

    padded = build_unscored_batch().apply(
        lambda values: torch.nn.functional.pad(values, (5, 0)) if values.ndim == 2 else values
    )
    for key in "advantage", "sample_log_probs":
        padded[key] = padded[key].where(padded["action_mask"], torch.nan)
    actual = run_step(
        padded.rename_key_("tokens", "ids").rename_key_("advantage", "custom_advantage"),
        "ids",
        "custom_advantage",
        True,
    )
    torch.testing.assert_close(
        actual, run_step(build_unscored_batch(), "tokens", "advantage", False), atol=1e-5, rtol=0
    )
    assert actual[0]["kl"] < 1e-8


def test_any_module_as_a_reference_has_its_dropout_off():
    network = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Dropout(0.5))
    policy = TensorDictModule(network, ["observation"], ["log_probs"])
    learner = Learner(policy, TokenLoss(torch.neg), SGD, reference=deepcopy(policy))
    batch = learner.score(TensorDict(observation=torch.ones(2, 3), batch_size=[2]))
    torch.testing.assert_close(batch["ref_log_probs"], policy(batch)["log_probs"])
