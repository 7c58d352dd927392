"""The passes of FSDP workers: shared prompts, the number of collective calls, and memory."""

import random
import warnings
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hybrid_models import build_hybrid_model
from tensordict import TensorDict

from rlmods import Learner, Parallel, RayLearner, TransformersWrapper, make_batch
from rlmods.distributed.mesh import DeviceMeshes
from rlmods.kernels.device_memory import limit_memory
from rlmods.learners.sharded import ShardedLearner
from rlmods.models.quantized_layers import quantize_layers
from rlmods.models.trainable import add_lora
from rlmods.models.trainable_state import gather_full_tensor, get_trainable_state
from rlmods.models.value_heads import ValueHead
from rlmods.objectives import GRPOLoss, SFTLoss, TokenLoss
from rlmods.testing import random_batch, tiny_model, tiny_policy

SGD = partial(torch.optim.SGD, lr=0.1)
PROMPT_LENGTH = 60


@pytest.fixture(scope="module")
def learner(cluster):
    with RayLearner(tiny_policy, SFTLoss(), SGD, workers=2, timeout=120) as learner:
        yield learner


def build_sharded_learner(worker, policy, loss, parallel=None, **options):
    """Reuse a worker's meshes, because each new process group adds polling threads."""
    parallel = parallel or Parallel()
    meshes = vars(worker).setdefault("test_meshes", {})
    if parallel not in meshes:
        meshes[parallel] = DeviceMeshes(parallel, worker.device)
    return ShardedLearner(meshes[parallel], policy, loss, SGD, **options)


def run_step(learner, batch):
    """Return the metrics and the weights after a step. With SGD, equal weights imply equal gradients."""
    metrics = learner.step(learner.score(batch.clone()))
    return metrics, {name: gather_full_tensor(value) for name, value in get_trainable_state(learner.policy).items()}


def assert_same_step(actual, expected):
    assert expected[0]["grad_norm"] > 0.01
    torch.testing.assert_close(actual[0], expected[0], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(actual[1], expected[1], atol=1e-6, rtol=0)


def build_long_prompt_batch() -> TensorDict:
    """Return two groups with one system prompt, for rank 0, and a group that shares nothing, for rank 1."""
    generator = random.Random(0)

    def draw_tokens(count):
        return generator.choices(range(10, 200), k=count)

    system_prompt = [3, *draw_tokens(PROMPT_LENGTH - 1)]
    prompts = [[*system_prompt, first, *draw_tokens(PROMPT_LENGTH - 1)] for first in (4, 5)]
    rows = [(prompt, draw_tokens(size)) for prompt in prompts for size in (2, 5)]
    other_prompt = [9, *draw_tokens(3 * PROMPT_LENGTH - 1)]
    rows += [(other_prompt, draw_tokens(size)) for size in (3, 4, 7)]
    return make_batch(*zip(*rows, strict=True))


def build_lora_model(quantization=None):
    model = tiny_model(hidden_size=64)
    if quantization:
        quantize_layers(model, quantization)
    model = add_lora(model, 2)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    return model


MODEL_BUILDERS = {
    "large matmuls": partial(tiny_model, hidden_size=256, initializer_range=0.03, tie_word_embeddings=True),
    "llama": tiny_model,
    "mixtral": partial(tiny_model, "mixtral"),
    "lora": build_lora_model,
    "qlora": partial(build_lora_model, "nf4"),
    "qwen3.5": partial(build_hybrid_model, "qwen3_5_text"),
}


@pytest.mark.parametrize(
    ("model_name", "reshard_layers", "parallel"),
    [
        *((name, reshard, Parallel()) for name in ("large matmuls", "qwen3.5") for reshard in (False, True)),
        ("lora", True, Parallel()),
        ("qlora", False, Parallel()),
        ("large matmuls", True, Parallel(tensor=2)),
        ("llama", True, Parallel(sequence=2)),
        ("mixtral", True, Parallel(expert=2)),
    ],
    ids=str,
)
def test_a_prompt_is_computed_once_a_step(learner, model_name, reshard_layers, parallel):
    def train(worker, model, batch):
        results = []
        sharded = partial(build_sharded_learner, worker, parallel=parallel, reshard_layers=reshard_layers)
        for build_learner in partial(Learner, optimizer=SGD), sharded:
            policy = TransformersWrapper(deepcopy(model))
            local_learner = build_learner(policy, SFTLoss(), micro_batch_tokens=1, score_keys=["old_log_probs"])
            results.append((run_step(local_learner, batch), policy.backend.trained_token_count))
        return results

    batch = build_long_prompt_batch()
    results = learner.run_on_workers(train, MODEL_BUILDERS[model_name](), batch)
    for (expected, _), (actual, _) in results:
        assert_same_step(actual, expected)
    unsharded_count = results[0][0][1]
    assert unsharded_count < 0.45 * batch["attention_mask"].sum()
    sharded_count = sum(count for _, (_, count) in results) / parallel.tensor
    # Any second pass over a prompt would exceed this bound. Dummy passes and padding add a few tokens.
    assert unsharded_count <= sharded_count < unsharded_count + PROMPT_LENGTH // 2


def test_a_critic_shares_prompts_too(learner):
    def train(worker, batch):
        results = []
        for build_learner in (
            partial(Learner, optimizer=SGD),
            partial(build_sharded_learner, worker, reshard_layers=True),
        ):
            torch.manual_seed(0)
            policy = tiny_policy(critic=tiny_policy(seed=1, heads={"values": ValueHead(32)}))
            loss = TokenLoss(
                lambda log_probs, values: (values - 1).square() - log_probs, in_keys=["log_probs", "values"]
            )
            results.append(run_step(build_learner(policy, loss, micro_batch_tokens=1), batch))
        return results

    for expected, actual in learner.run_on_workers(train, build_long_prompt_batch()):
        assert_same_step(actual, expected)


def test_layers_that_fit_are_gathered_and_reduced_once_a_step(learner):
    def count_collectives(worker, limit_bytes):
        policy = tiny_policy(precision="bf16")
        local_learner = build_sharded_learner(worker, policy, SFTLoss(), micro_batch_tokens=1)
        with (
            limit_memory(worker.device, limit_bytes) if dist.get_rank() else nullcontext(),
            mock.patch.object(dist, "all_gather_single", wraps=dist.all_gather_single) as all_gather,
            mock.patch.object(dist, "reduce_scatter_single", wraps=dist.reduce_scatter_single) as reduce_scatter,
        ):
            norm = local_learner.step(random_batch())["grad_norm"]
        return all_gather.call_count, reduce_scatter.call_count, policy.gradient_checkpointing, norm

    expected_norm = Learner(tiny_policy(precision="bf16"), SFTLoss(), SGD).step(random_batch())["grad_norm"]
    norm = pytest.approx(expected_norm, rel=0.02)
    assert learner.run_on_workers(count_collectives, 10**10) == [(3, 3, None, norm)] * 2  # The root and two layers.
    # Only rank 1 lacks memory, and both ranks reshard their layers and enable gradient checkpointing.
    first_result, second_result = learner.run_on_workers(count_collectives, 10**9)
    assert first_result == second_result and first_result[1] > 3 and first_result[2:] == (True, norm)


@pytest.mark.parametrize(
    ("phase", "max_tokens", "reshard_layers", "last_remedy"),
    [
        ("forward", 30, True, "micro_batch_tokens="),
        ("backward", 30, False, "micro_batch_tokens="),
        ("backward", 0, True, "gradient_checkpointing=true"),
    ],
)
def test_a_pass_that_runs_out_of_memory_on_one_rank_is_repeated_on_all(
    learner, phase, max_tokens, reshard_layers, last_remedy
):
    def train(worker, batch):
        policy = tiny_policy()

        def check_size(token_count, *_):
            if token_count > max_tokens and dist.get_rank() == 1 and not policy.gradient_checkpointing:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        def watch_output(module, inputs, output):
            if phase == "forward":
                check_size(output.shape[1])
            elif output.requires_grad:  # The gradients of the upper layer exist by then.
                output.register_hook(partial(check_size, output.shape[1]))

        policy.model.model.layers[0].mlp.register_forward_hook(watch_output)
        local_learner = build_sharded_learner(worker, policy, GRPOLoss(kl_coef=0.1), reshard_layers=reshard_layers)
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = run_step(local_learner, batch)
        return result, [str(warning.message) for warning in caught if "out of memory" in str(warning.message)]

    batch = random_batch(groups=3, max_length=20)
    expected = run_step(Learner(tiny_policy(), GRPOLoss(kl_coef=0.1), SGD), batch)
    results = learner.run_on_workers(train, batch)
    for actual, messages in results:
        assert_same_step(actual, expected)
        assert messages == results[0][1] and last_remedy in messages[-1]
        assert ("reshard_layers=true" in messages[0]) != reshard_layers


def test_an_error_on_one_rank_is_raised_on_all_and_keeps_the_workers(learner):
    def train(worker):
        def fail_on_rank_one(log_probs):
            return -log_probs * (1 / (1 - dist.get_rank()))

        local_learner = build_sharded_learner(worker, tiny_policy(), TokenLoss(fail_on_rank_one), reshard_layers=True)
        try:
            local_learner.step(random_batch())
        except ZeroDivisionError:
            local_learner.loss = SFTLoss()
            return run_step(local_learner, random_batch())
        return None

    for actual in learner.run_on_workers(train):
        assert_same_step(actual, run_step(Learner(tiny_policy(), SFTLoss(), SGD), random_batch()))


def test_in_bf16_the_weights_that_transformers_keeps_in_float32_are_not_rounded(learner):
    def train(worker):
        model = tiny_model()
        model._keep_in_fp32_modules_strict = ["input_layernorm"]
        layer, dtypes = model.model.layers[0], set()
        local_learner = build_sharded_learner(worker, TransformersWrapper(model, precision="bf16"), SFTLoss())
        layer.mlp.register_forward_pre_hook(
            lambda mlp, _: dtypes.add((layer.input_layernorm.weight.dtype, mlp.up_proj.weight.dtype))
        )
        local_learner.step(random_batch())
        return dtypes, layer.input_layernorm.weight.tolist()

    first_result, second_result = learner.run_on_workers(train)
    assert first_result == second_result and first_result[0] == {(torch.float32, torch.bfloat16)}
    assert set(first_result[1]) != {1}
