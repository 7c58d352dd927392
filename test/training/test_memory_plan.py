import re
from functools import partial
from pathlib import Path

import pytest
import torch
from hybrid_models import HYBRID_FAMILIES, build_hybrid_model
from transformers import AutoConfig

import rlmods
from rlmods import InputError
from rlmods.cli import main
from rlmods.testing import tiny_model, tiny_tokenizer
from rlmods.training.memory_check import plan_run
from rlmods.training.model_shapes import measure_model

ROWS = [{"prompt": "a", "chosen": "bcd", "rejected": "e"}]
QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "vocab_size": 151_936}
MAMBA_SIZES = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_chunk_size": 16}
MAMBA_SIZES |= {"num_key_value_heads": 2, "intermediate_size": 32}
MAMBA_HYBRIDS = {
    "falcon_h1": {"mamba_d_ssm": 64},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
}
GRPO_8B = "model=large device=cuda prompts_per_step=1 max_new_tokens=2048"


@pytest.fixture
def _save_8b_config():
    """The directory has no weights, so any attempt to load them fails."""
    AutoConfig.for_model("qwen3", num_key_value_heads=8, **QWEN3_8B).save_pretrained("large")
    tiny_tokenizer().save_pretrained("large")


def count_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gpt2", {"trainable_layers": 1, "precision": "bf16", "optimizer": {"name": "muon"}}),
        ("gpt2", {"lora": {"rank": 4}, "quantization": "int8"}),
        ("mixtral", {"lora": {"rank": 4}, "quantization": "nf4", "precision": "bf16"}),
    ],
)
@pytest.mark.filterwarnings("ignore:This CPU has no bf16")
def test_the_planned_state_equals_the_tensors_of_the_run(family, options):
    tiny_model(family).save_pretrained("source")
    tiny_tokenizer().save_pretrained("source")
    options = options | {"model": "source", "recipe": "dpo"}
    planned = plan_run(options)[0].phases["update"]
    learner = rlmods.train(dataset=ROWS, steps=1, progress=False, save_every=0, **options).learner
    state = learner.state_dict()
    optimizer_tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(state["optimizer"]) if torch.is_tensor(leaf)]
    weights = list(learner.policy.parameters())
    assert planned["frozen weights"] == count_bytes(weight for weight in weights if not weight.requires_grad)
    assert planned["trainable weights"] == count_bytes(weight for weight in weights if weight.requires_grad)
    assert planned["optimizer state"] == count_bytes(tensor for tensor in optimizer_tensors if tensor.ndim)
    assert planned["reference"] == count_bytes(state["reference"]["start"].values())


@pytest.mark.parametrize("family", [*HYBRID_FAMILIES, "mamba2", *MAMBA_HYBRIDS])
def test_the_planned_kv_cache_and_recurrent_states_equal_those_of_the_engine(family):
    is_mamba_hybrid = family in MAMBA_HYBRIDS
    model = (
        tiny_model(family, **MAMBA_SIZES, **MAMBA_HYBRIDS[family]) if is_mamba_hybrid else build_hybrid_model(family)
    )
    policy = rlmods.TransformersWrapper(model)
    shape, layers = measure_model(policy, None), policy.backend.layers
    assert policy.path == "tree"
    assert shape.kv_values_per_token == layers.count_kv_values()
    assert shape.state_bytes_per_sequence == layers.count_state_bytes()


@pytest.mark.usefixtures("_save_8b_config")
def test_the_command_names_the_options_with_which_an_8b_model_fits(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(f"plan grpo {GRPO_8B} memory_gb=12".split())
    report = capsys.readouterr().out
    assert re.search(r"trainable weights +32\.76", report) and "does not fit in 12.00 GB" in report
    remedy = re.search(r"With (.*), it would need", report)[1]
    assert remedy == "lora.rank=16 quantization=nf4"
    main(f"plan grpo {GRPO_8B} memory_gb=12 {remedy}".split())
    assert "with gradient checkpointing" in capsys.readouterr().out
    main(f"plan grpo {GRPO_8B} memory_gb=80 lora.rank=16".split())
    assert "without gradient checkpointing" in capsys.readouterr().out


def test_a_mixture_of_experts_fits_with_quantized_experts_and_no_adapter_on_them():
    sizes = {"hidden_size": 4096, "moe_intermediate_size": 768, "num_experts": 512, "num_hidden_layers": 2}
    AutoConfig.for_model("qwen3_moe", vocab_size=1000, **sizes).save_pretrained("large")
    options = {"model": "large", "recipe": "sft", "device": "cuda", "memory_gb": 8, "lora.rank": 16}
    _, report = plan_run(options)
    assert "With lora.targets=[q_proj,k_proj,v_proj,o_proj] quantization=nf4, it would need" in report[-1]


def test_routing_replay_is_planned_with_eager_layers():
    tiny_model("mixtral").config.save_pretrained("experts")
    options = {"model": "experts", "device": "cuda", "memory_gb": 8, "sampler": "vllm"}
    overrides = {}, {"compile": False}, {"vllm": {"enable_return_routed_experts": False}}
    replayed, eager, compiled = (plan_run(options | override)[0].micro_batch.activation_bytes for override in overrides)
    assert replayed == eager > compiled


@pytest.mark.usefixtures("_save_8b_config")
def test_train_rejects_a_run_that_cannot_fit_before_it_loads_weights():
    with pytest.raises(InputError, match=r"needs 131\.05 GB .* 100\.00 GB are available .* With .*lora\.rank=16"):
        rlmods.train("large", ["Text."], recipe="sft", memory_gb=100, device="cpu")


def test_train_only_warns_if_the_fit_depends_on_the_lengths_of_the_rows():
    model = tiny_model()
    state_gb = 16 * model.num_parameters() / 1e9
    train = partial(rlmods.train, model, ["Text."], tokenizer=tiny_tokenizer(), recipe="sft", steps=1, progress=False)
    with pytest.raises(InputError, match="optimizer state alone"):
        train(memory_gb=0.99 * state_gb)
    with pytest.warns(UserWarning, match="may need"):
        assert train(memory_gb=1.01 * state_gb).metrics[-1]["step"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantization": "nf4"}, r"Set lora\.rank"),
        ({"quantization": "nf4", "lora.rank": 4, "sampler": "vllm", "vllm.merge_lora": False}, "other weights"),
        ({"optimizer.name": "adamw_8bit", "workers": 2}, "sharded weights"),
        ({"offload_activations": True, "device": "cpu"}, "no effect"),
        ({"model": None}, "model is required"),
        ({"model": "./missing"}, "The directory does not exist"),
    ],
)
def test_unsupported_combinations_are_rejected(options, cause, model_dir):
    with pytest.raises(InputError, match=cause):
        plan_run({"recipe": "grpo", "model": model_dir} | options)


def test_a_plan_counts_the_adapter_and_the_quantization_of_a_saved_adapter(model_dir):
    options = {"recipe": "dpo", "lora": {"rank": 4}, "quantization": "nf4"}
    trainer = rlmods.train(model_dir, ROWS, steps=1, progress=False, **options)
    expected = plan_run({"model": model_dir} | options)[0].minimum_bytes
    adapter_dir = Path(trainer.run.folder, "adapter")
    assert plan_run({"model": str(adapter_dir), "recipe": "dpo"})[0].minimum_bytes == expected


@pytest.mark.usefixtures("_save_8b_config")
def test_a_ray_run_is_planned_for_gpus_unless_its_device_is_set():
    options = {"model": "large", "workers": 2, "memory_gb": 80}
    default, gpu, cpu = (plan_run(options | {"device": device})[0].phases for device in (None, "cuda", "cpu"))
    assert default == gpu != cpu


@pytest.mark.usefixtures("_save_8b_config")
def test_workers_shard_all_but_the_quantized_layers_and_gather_the_embeddings():
    options = {
        "model": "large",
        "recipe": "sft",
        "device": "cuda",
        "memory_gb": 24,
        "lora.rank": 1,
        "quantization": "nf4",
    }
    local, one, four = (plan_run(options | {"workers": count})[0].phases["update"] for count in (0, 1, 4))
    embedding_bytes = 2 * 2 * 151_936 * 4096
    assert one == local and four["gathered embeddings"] == embedding_bytes
    assert local["frozen weights"] - four["frozen weights"] == pytest.approx(0.75 * embedding_bytes, rel=1e-3)
