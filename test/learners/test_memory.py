from copy import deepcopy
from functools import partial

import pytest
import torch

from rlmods import InputError, Learner, TransformersWrapper, make_batch
from rlmods.kernels.device_memory import limit_memory
from rlmods.learners.optimizers import OptimizerFactory, adamw, adamw_8bit
from rlmods.objectives import GRPOLoss, SFTLoss, TokenLoss
from rlmods.testing import random_batch, tiny_model, tiny_policy

SGD = partial(torch.optim.SGD, lr=1.0)


def compute_update(policy, batch, loss=None, **options):
    """Return the negative gradient that one step applies, and the step's metrics."""
    before = torch.nn.utils.parameters_to_vector(policy.parameters()).detach().clone()
    learner = Learner(policy, loss or GRPOLoss(kl_coef=0.1), SGD, max_grad_norm=None, **options)
    metrics = learner.step(learner.score(batch.clone()))
    return torch.nn.utils.parameters_to_vector(policy.parameters()).detach() - before, metrics


def limit_pass_tokens(policy, max_tokens, max_checkpointed_tokens=0):
    """Make larger passes run out of memory. One with gradients fails after the upper layer's backward pass."""

    def check_size(token_count, *_):
        if token_count > (max_checkpointed_tokens if policy.gradient_checkpointing else max_tokens):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def watch_output(module, inputs, output):
        if output.requires_grad:
            output.register_hook(partial(check_size, output.shape[:2].numel()))
        elif max_tokens > 20:
            check_size(output.shape[:2].numel())

    policy.model.model.layers[0].register_forward_hook(watch_output)


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_passes_that_run_out_of_memory_are_split_and_give_the_same_gradient(share_prefixes):
    batch = random_batch()
    expected, expected_metrics = compute_update(tiny_policy(), batch)
    policy = tiny_policy(share_prefixes=share_prefixes)
    limit_pass_tokens(policy, 30)
    with pytest.warns(UserWarning, match=r"repeated with micro_batch_tokens=\d+"):
        actual, metrics = compute_update(policy, batch)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-4)
    assert metrics == pytest.approx(expected_metrics, abs=1e-5) and policy.gradient_checkpointing is None


@pytest.mark.filterwarnings("ignore:A pass ran out of memory")
def test_a_row_that_runs_out_of_memory_enables_checkpointing_unless_it_is_set():
    batch = random_batch()
    policy = tiny_policy()
    limit_pass_tokens(policy, 1, max_checkpointed_tokens=30)
    actual, _ = compute_update(policy, batch)
    torch.testing.assert_close(actual, compute_update(tiny_policy(), batch)[0], atol=1e-6, rtol=1e-4)
    assert policy.gradient_checkpointing is True

    policy = tiny_policy(gradient_checkpointing=False)
    limit_pass_tokens(policy, 1, max_checkpointed_tokens=30)
    with pytest.raises(torch.OutOfMemoryError, match=r"cannot be split further.*rlmods plan"):
        compute_update(policy, batch)
    assert all(weight.grad is None for weight in policy.parameters())


@pytest.mark.parametrize(
    ("setting", "spare_bytes", "expected"), [(None, 10**9, None), (None, 10**6, True), (False, 10**6, False)]
)
def test_checkpointing_is_enabled_only_if_the_longest_row_does_not_fit(setting, spare_bytes, expected):
    policy = tiny_policy(gradient_checkpointing=setting)
    with limit_memory(torch.device("cpu"), 10**9 + spare_bytes):
        compute_update(policy, make_batch([[5]], [[6] * 400]), SFTLoss())
    assert policy.gradient_checkpointing is expected


def test_offloading_copies_each_layer_input_and_keeps_the_gradient(monkeypatch):
    copied_shapes = []

    class RecordingHooks(torch.autograd.graph.save_on_cpu):
        def __enter__(self):
            pack = self.pack_hook
            self.pack_hook = lambda tensor: copied_shapes.append(tuple(tensor.shape)) or pack(tensor)
            return super().__enter__()

    monkeypatch.setattr("rlmods.models.patches.forward_pass.save_on_cpu", RecordingHooks)
    batch = make_batch([[5, 6]], [[7, 8, 9]])
    actual, _ = compute_update(tiny_policy(offload_activations=True), batch, SFTLoss())
    assert [shape for shape in copied_shapes if shape != (0,)] == [(1, 4, 32)] * 2
    torch.testing.assert_close(actual, compute_update(tiny_policy(), batch, SFTLoss())[0])
    with pytest.raises(InputError, match="offload_activations"):
        tiny_policy(offload_activations=True, gradient_checkpointing=False)


@pytest.mark.parametrize(("loss_weight", "overflows"), [(1e-6, False), (100, True)])
def test_fp16_gradients_neither_underflow_nor_overflow(loss_weight, overflows):
    batch = random_batch()
    loss = TokenLoss(lambda log_probs: -loss_weight * log_probs)
    gradients = []
    for precision in ("fp32", "fp16"):
        learner = Learner(tiny_policy(precision=precision), loss, SGD, max_grad_norm=None)
        weights = list(learner.policy.parameters())
        learner.optimizer.register_step_pre_hook(
            lambda *_, weights=weights: gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))
        )
        metrics = learner.step(batch)
    assert (gradients[1] - gradients[0]).norm() < 0.01 * gradients[0].norm()
    assert metrics["grad_norm"] == pytest.approx(float(gradients[0].norm()), rel=0.01)
    assert (metrics["loss_scale"] < 2**16) == overflows and not metrics["skipped"]
    resumed = Learner(tiny_policy(precision="fp16"), loss, SGD)
    resumed.load_state_dict(learner.state_dict())
    assert resumed.state_dict()["loss_scale"]["scale"] == metrics["loss_scale"]


def test_a_non_finite_fp16_loss_skips_the_step_and_keeps_the_scale():
    learner = Learner(tiny_policy(precision="fp16"), TokenLoss(lambda log_probs: log_probs * torch.nan), SGD)
    with pytest.warns(UserWarning, match="not finite"):
        metrics = learner.step(random_batch())
    assert (metrics["skipped"], metrics["loss_scale"], learner.version) == (1, 2**16, 0)


def test_8_bit_adamw_follows_adamw_with_less_state_and_resumes_exactly():
    def build_learner(optimizer):
        policy = TransformersWrapper(tiny_model(hidden_size=128, intermediate_size=256))
        return Learner(policy, SFTLoss(), OptimizerFactory(partial(optimizer, head_lr=0, lr=1e-3, weight_decay=0)))

    batch = random_batch()
    learner, reference = build_learner(adamw_8bit), build_learner(adamw)
    losses, expected = ([item.step(batch)["loss"] for _ in range(5)] for item in (learner, reference))
    assert losses == pytest.approx(expected, rel=0.02) and losses[-1] < 0.7 * losses[0]
    states = learner.optimizer.optimizers[0].state.values()
    assert len(states) == 14 and {state["state1"].dtype for state in states} == {torch.uint8}
    resumed = build_learner(adamw_8bit)
    resumed.load_state_dict(deepcopy(learner.state_dict()))
    assert [resumed.step(batch) for _ in range(2)] == [learner.step(batch) for _ in range(2)]
