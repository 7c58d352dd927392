"""A mixture of experts uses the experts in `sample_experts`, and its routers still get gradients."""

from functools import partial

import pytest
import torch
from sampler_records import add_routing, select_experts

from rlmods import InputError, Learner, TransformersWrapper, ValueHead, make_batch
from rlmods.distributed.process_group import DistributedGroup
from rlmods.kernels.selection import Kernels
from rlmods.kernels.varlen_attention import VarlenTreeAttention
from rlmods.learners import memory
from rlmods.learners.micro_batch_runner import MicroBatchRunner
from rlmods.models.trainable import add_lora
from rlmods.objectives import GRPOLoss, SFTLoss
from rlmods.testing import tiny_model, tiny_policy

SIZES = {"num_key_value_heads": 4, "intermediate_size": 32, "num_experts_per_tok": 2}
SHARED_EXPERTS = {"n_routed_experts": 4, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "deepseek_v3": {**SHARED_EXPERTS, "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "minimax_m2": {"num_local_experts": 4, "head_dim": 8},
    "llama4_text": {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 32},
}


def compute_routed_log_probs(model, row):
    """Run Mixtral on one row, with the weights of `select_experts` computed here."""
    tokens = row["tokens"][row["attention_mask"]]

    def route(layer_index, router, inputs, output):
        experts = select_experts(tokens)[:, layer_index]
        return output[0], output[0].gather(1, experts).softmax(1), experts

    hooks = [
        layer.mlp.gate.register_forward_hook(partial(route, index)) for index, layer in enumerate(model.model.layers)
    ]
    log_probs = model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
    for hook in hooks:
        hook.remove()
    return log_probs[row["action_mask"][1 : len(tokens)]]


@pytest.mark.parametrize(
    ("options", "micro_batch_tokens"),
    [({}, None), ({}, 110), ({"gradient_checkpointing": True}, None), ({"share_prefixes": False}, None)],
    ids=["tree", "shared_prefix", "checkpointing", "plain"],
)
def test_the_update_is_that_of_the_recorded_routing(options, micro_batch_tokens):
    prompt = list(range(10, 110))
    batch = add_routing(make_batch([prompt] * 3, [[5, 6, 7, 8] * 2, [5, 6, 9] * 3, [200] * 7]))
    model = tiny_model("mixtral")
    loss = -torch.cat([compute_routed_log_probs(model, row) for row in batch]).mean()
    loss.backward()
    policy = tiny_policy("mixtral", **options)
    assert abs(SFTLoss()(policy(batch.exclude("sample_experts")))["loss"] - loss) > 1e-3

    optimizer = partial(torch.optim.SGD, lr=1)
    learner = Learner(policy, SFTLoss(), optimizer, max_grad_norm=None, micro_batch_tokens=micro_batch_tokens)
    assert learner.step(batch)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert all(layer.mlp.gate.weight.grad.abs().max() > 1e-4 for layer in model.model.layers)
    for updated, initial in zip(policy.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(initial - updated, initial.grad, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("error:.*ignores the sampler's routing")
def test_a_model_with_adapters_on_its_routers_and_experts_replays_the_routing():
    batch = add_routing(make_batch([[5, 6, 7, 8]], [[9, 10, 11]]))
    policy = TransformersWrapper(add_lora(tiny_model("mixtral"), 2), gradient_checkpointing=True)
    log_probs = policy(batch)["log_probs"][batch["action_mask"]]
    torch.testing.assert_close(log_probs, compute_routed_log_probs(tiny_model("mixtral"), batch[0]))
    log_probs.sum().backward()
    assert any(weight.grad.any() for name, weight in policy.named_parameters() if ".gate.lora_B" in name)


@pytest.mark.filterwarnings("error:.*ignores the sampler's routing")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_router_of_each_family_selects_the_recorded_experts(family):
    policy = TransformersWrapper(tiny_model(family, **SIZES | FAMILIES[family]))
    modules = dict(policy.model.model.layers[1].named_modules())
    router = next(module for name, module in modules.items() if name.endswith((".gate", ".router")))
    outputs = []
    router.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    batch = add_routing(make_batch([[5, 6, 7, 8]], [[9, 10, 11]]))
    policy(batch)["log_probs"].sum().backward()
    (output,) = outputs
    selected = output[0].nonzero()[:, 1].view(-1, 2) if family == "llama4_text" else output[2].sort().values
    assert selected.equal(select_experts(batch["tokens"][0, :-1])[:, 1].sort().values)
    assert router.weight.grad.any()


def test_micro_batches_are_sized_for_eager_layers(emulated_gpu, monkeypatch):
    emulated_gpu.kernels = Kernels(tree_attention=VarlenTreeAttention)
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 2 * 10**7)
    rows = [[token] * 400 for token in range(3, 103)]
    batch = make_batch([row[:1] for row in rows], rows)
    runner = MicroBatchRunner(None, torch.device("cuda"), DistributedGroup())

    def count_micro_batches(batch, compiles):
        return len(runner.create_plan(tiny_policy("mixtral", precision="bf16", compile=compiles), batch, range(100)))

    eager_count = count_micro_batches(batch, compiles=False)
    assert count_micro_batches(batch, compiles=True) < eager_count
    assert count_micro_batches(add_routing(batch), compiles=True) == eager_count


def test_other_models_use_their_own_routing():
    batch = add_routing(make_batch([[5, 6]], [[7, 8, 9]]))
    reference = tiny_policy()
    policy = tiny_policy("mixtral", critic=tiny_policy(heads={"values": ValueHead(32)}))
    learner = Learner(policy, GRPOLoss(kl_coef=1), torch.optim.SGD, reference=reference, score_keys=["values"])
    assert learner.score(batch)["ref_log_probs"].allclose(reference.log_probs(batch.exclude("sample_experts")))
    with pytest.raises(InputError, match="on this model: LlamaForCausalLM has no router"):
        reference(batch)
