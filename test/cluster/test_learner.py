import json
import math
import os
import socket
import threading
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import ray
import safetensors.torch
import torch
from multimodal_checkpoints import save_multimodal_checkpoint
from peft import LoraConfig, get_peft_model
from sampler_records import add_routing
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.utils._pytree import tree_map_only

from rlmods import InputError, Learner, LearnerLost, Parallel, RayLearner, Run, TransformersWrapper
from rlmods.collectors import Collector
from rlmods.config.plugins import PluginLoader
from rlmods.distributed.mesh import DeviceMeshes
from rlmods.envs import ChatEnv
from rlmods.learners import optimizers
from rlmods.learners.sharded import ShardedLearner
from rlmods.models.loading import load_model
from rlmods.models.trainable import add_lora
from rlmods.models.trainable_state import gather_full_tensor, get_trainable_state
from rlmods.objectives import ConstantLength, GRPOLoss, SequenceMean, TokenLoss, TokenMean
from rlmods.recipes.options import build_config
from rlmods.recipes.registry import RECIPES, build_recipe
from rlmods.testing import random_batch, tiny_model, tiny_policy, tiny_tokenizer
from rlmods.training.model_builder import ModelSources, build_models

ADAM = partial(torch.optim.AdamW, lr=1e-3)
SGD = partial(torch.optim.SGD, lr=0.1)


class TrainingResult(NamedTuple):
    metrics: list[dict[str, float]]
    weights: dict[str, torch.Tensor]


@pytest.fixture(scope="module")
def learner(cluster):
    with RayLearner(tiny_policy, GRPOLoss(kl_coef=0.1), ADAM, workers=2, timeout=120) as learner:
        yield learner


def build_rollouts(groups=3, group_size=4, seed=0):
    batch = random_batch(groups, group_size, max_length=20, seed=seed)
    return batch.exclude("log_probs", "old_log_probs", "ref_log_probs", "values", "entropy", "scores")


def get_meshes(worker, parallel):
    """Reuse a worker's meshes. Each new process group adds polling threads, which would slow all later tests."""
    meshes = vars(worker).setdefault("test_meshes", {})
    if parallel not in meshes:
        meshes[parallel] = DeviceMeshes(parallel, worker.device)
    return meshes[parallel]


def train_unsharded_and_sharded(
    worker, build_components, batch, parallel, optimizer=SGD, reshard_layers=False, **options
):
    """In a worker, run two steps unsharded and two sharded. With SGD, equal weights imply equal gradients."""
    results = []
    for learner_class in Learner, partial(ShardedLearner, get_meshes(worker, parallel), reshard_layers=reshard_layers):
        torch.manual_seed(0)
        (policy, reference), loss = build_components()
        local_learner = learner_class(
            policy, loss, optimizer, reference=reference, **{"micro_batch_tokens": 60} | options
        )
        if "tokens" in batch and "log_probs" in policy.out_keys:  # So that the ratio is not clipped.
            batch = batch.clone().set("sample_log_probs", local_learner.log_probs(batch))
        metrics = [local_learner.step(local_learner.score(batch.clone())) for _ in range(2)]
        weights = {name: gather_full_tensor(value) for name, value in get_trainable_state(policy).items()}
        results.append(TrainingResult(metrics, weights))
    return results


def assert_matches_unsharded(learner, build_components, batch, parallel=None, **options):
    train = partial(train_unsharded_and_sharded, **options)
    for unsharded, sharded in learner.run_on_workers(train, build_components, batch, parallel or Parallel()):
        assert unsharded.metrics[0]["grad_norm"] > 0.01
        torch.testing.assert_close(sharded.metrics, unsharded.metrics, atol=1e-5, rtol=1e-4)
        # At lr=0.1, this allows a gradient error of 1e-5.
        torch.testing.assert_close(sharded.weights, unsharded.weights, atol=1e-6, rtol=0)


def make_grpo_factory(family, **options):
    return lambda: ((tiny_policy(family, **options), None), GRPOLoss(kl_coef=0.1))


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        *((family, Parallel()) for family in ("llama", "gpt2", "gemma2", "mixtral", "lfm2", "t5")),
        *((family, Parallel(tensor=2)) for family in ("llama", "qwen3", "gemma2")),
        *((family, Parallel(sequence=2)) for family in ("llama", "gemma2")),
        ("mixtral", Parallel(expert=2)),
        ("mixtral", Parallel(tensor=2, expert=2)),
        ("mixtral", Parallel(sequence=2, expert=2)),
    ],
    ids=str,
)
def test_each_parallelism_gives_the_gradient_of_one_process(learner, family, parallel):
    batch = add_routing(build_rollouts()) if parallel.expert > 1 and parallel.tensor == 1 else build_rollouts()
    assert_matches_unsharded(learner, make_grpo_factory(family), batch, parallel, reshard_layers=True)


@pytest.mark.parametrize(
    ("family", "parallel", "reshard_layers"),
    [
        *((family, Parallel(), True) for family in ("gpt2", "gemma2", "lfm2", "t5")),
        *((family, Parallel(), False) for family in ("mixtral", "t5")),
        ("mixtral", Parallel(expert=2), True),
    ],
    ids=str,
)
def test_a_rank_without_rows_joins_the_collective_calls(learner, family, parallel, reshard_layers):
    batch = build_rollouts()[:1]
    assert_matches_unsharded(learner, make_grpo_factory(family), batch, parallel, reshard_layers=reshard_layers)


@pytest.mark.parametrize("parallel", [Parallel(), Parallel(tensor=2), Parallel(sequence=2)], ids=str)
def test_gradient_checkpointing_and_optimizer_offloading_match_one_process(learner, parallel):
    build_components = make_grpo_factory("llama", gradient_checkpointing=True)
    optimizer = partial(SGD, momentum=0.5)
    assert_matches_unsharded(
        learner, build_components, build_rollouts(), parallel, optimizer=optimizer, offload_optimizer=True
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in RECIPES if name not in ("distill", "gdpo")),
        ("distill", {"teacher": True}),
        ("distill", {"teacher": True, "algorithm": {"exact": True}}),
        ("ppo", {"critic": True, "trainable_layers": 1}),
        ("grpo", {"lora": {"rank": 2}, "kl_coef": 0.1, "entropy_coef": 0.1}),
        ("dpo", {"reference": True}),
    ],
    ids=str,
)
def test_each_recipe_matches_one_process(learner, name, options, model_dir):
    def build_components():
        arguments = {"recipe": name, "model": model_dir, **options}
        arguments |= {role: tiny_model(seed=1) for role in ("teacher", "critic", "reference") if options.get(role)}
        config = build_config(arguments)
        recipe = build_recipe(config, arguments, PluginLoader())
        return build_models(ModelSources.from_options(arguments), config, recipe), recipe.loss

    batch = build_rollouts(5, 2).exclude("teacher_kl", "q_values", "q_log_probs")
    assert_matches_unsharded(learner, build_components, batch, reshard_layers=bool(options))


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize(("family", "parallel"), [("llama", Parallel(tensor=2)), ("mixtral", Parallel(expert=2))])
def test_each_optimizer_matches_one_process(learner, name, family, parallel):
    optimizer = optimizers.OptimizerFactory(
        partial(getattr(optimizers, name), head_lr=0.1, lr=1e-3, weight_decay=0.1, eps=1e-4)
    )
    unsharded, sharded = learner.run_on_workers(
        train_unsharded_and_sharded, make_grpo_factory(family), build_rollouts(), parallel, optimizer
    )[0]
    tolerance = 3e-4 if name == "muon" else 1e-6  # Muon orthogonalizes in bf16.
    torch.testing.assert_close(sharded.weights, unsharded.weights, atol=tolerance, rtol=0)


def test_a_plain_tensordict_module_matches_one_process(learner):
    def build_components():
        network = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 4))
        loss = TokenLoss(lambda values: values.square(), in_keys=["values"])
        return (TensorDictModule(network, ["state"], ["values"]), None), loss

    batch = TensorDict(state=torch.randn(5, 3), action_mask=torch.ones(5, 4, dtype=torch.bool), batch_size=[5])
    assert_matches_unsharded(learner, build_components, batch)


@pytest.mark.parametrize(
    ("family", "parallel", "cause"),
    [
        ("gpt2", Parallel(tensor=2), "Cannot parallelize"),
        ("llama", Parallel(expert=2), "no `ep_plan`"),
        ("lfm2", Parallel(sequence=2), "recurrent layers"),
        ("mamba", Parallel(sequence=2), "padded batches"),
    ],
)
def test_an_unsupported_parallelism_is_rejected(learner, family, parallel, cause):
    with pytest.raises(InputError, match=cause):
        learner.run_on_workers(train_unsharded_and_sharded, make_grpo_factory(family), build_rollouts(), parallel)


def resume_and_train(worker, parallel, file):
    local_learner = ShardedLearner(
        DeviceMeshes(parallel, torch.device("cpu")), tiny_policy(seed=5), GRPOLoss(kl_coef=0.1), ADAM
    )
    local_learner.load_file(file)
    return [local_learner.step(local_learner.score(build_rollouts(seed=seed))) for seed in (1, 2)]


def test_checkpoints_resume_on_any_number_of_workers(learner):
    learner.step(learner.score(build_rollouts()))
    with Run("run") as run:
        run.log({})
        file = (run.save(learner=learner) / "learner.pt").resolve()
    assert sorted(path.suffix for path in file.with_suffix("").iterdir()) == [".safetensors"] * 2
    unsharded = Learner(tiny_policy(seed=5), GRPOLoss(kl_coef=0.1), ADAM)
    unsharded.load_file(file)
    torch.testing.assert_close(unsharded.state_dict()["weights"], learner.state_dict()["weights"], atol=0, rtol=0)
    unsharded_file = Path("unsharded.pt").resolve()
    torch.save(unsharded.state_dict(), unsharded_file)

    expected = [learner.step(learner.score(build_rollouts(seed=seed))) for seed in (1, 2)]
    results = [[unsharded.step(unsharded.score(build_rollouts(seed=seed))) for seed in (1, 2)]]
    for parallel, source in [(Parallel(tensor=2), file), (Parallel(), unsharded_file)]:
        results += learner.run_on_workers(resume_and_train, parallel, source)
    torch.testing.assert_close(results, [expected] * 5, atol=1e-5, rtol=1e-4)
    assert unsharded.version == learner.version


def test_a_sharded_checkpoint_of_format_1_loads_on_workers(learner):
    fixtures = Path(__file__).parents[1] / "fixtures/format_1"
    file = fixtures / "sharded/run/checkpoints/step-000002/learner.pt"

    def load_checkpoint(worker):
        meshes = get_meshes(worker, Parallel())
        states = []
        for learner_class in Learner, partial(ShardedLearner, meshes):
            policy = TransformersWrapper.from_pretrained(fixtures / "start")
            optimizer = optimizers.OptimizerFactory(partial(optimizers.adamw, lr=1e-2, head_lr=1e-2, weight_decay=0))
            local_learner = learner_class(policy, GRPOLoss(), optimizer)
            local_learner.load_file(file)
            assert local_learner.version == 2
            state = local_learner.state_dict()
            states.append(
                tree_map_only(torch.Tensor, gather_full_tensor, [state["weights"], state["optimizer"]["state"]])
            )
        return states

    unsharded, sharded = learner.run_on_workers(load_checkpoint)[0]
    torch.testing.assert_close(sharded, unsharded, atol=0, rtol=0)


def test_synced_weights_equal_saved_weights(learner):
    policy = tiny_policy(seed=3)
    learner.step(learner.score(build_rollouts()))
    collector = Collector(ChatEnv(["a"]), policy)
    collector.update_weights(learner)
    assert policy.version == learner.version > 0
    assert collector.updater.gap < 1e-5
    learner.save_pretrained("saved")
    torch.testing.assert_close(TransformersWrapper.from_pretrained("saved").state_dict(), policy.state_dict())


def test_sync_verification_rejects_a_different_model(learner):
    other = TransformersWrapper(tiny_model(hidden_act="relu"), tiny_tokenizer())
    with pytest.raises(RuntimeError, match="verification failed"):
        Collector(ChatEnv(["a"]), other).update_weights(learner)
    with pytest.raises(InputError, match="another model"):
        Collector(ChatEnv(["a"]), tiny_policy("gpt2")).update_weights(learner)


def test_a_workers_traceback_reaches_the_controller(learner):
    def divide_by_zero(worker):
        return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        learner.run_on_workers(divide_by_zero)
    assert "in divide_by_zero" in caught.value.__notes__[0]
    with pytest.raises(InputError, match="advantage"):
        learner.step(learner.score(build_rollouts().exclude("advantage")))


def test_a_breakpoint_in_a_worker_can_be_attached_to(learner):
    def enter_debugger(worker):
        value = 6 * 7
        if torch.distributed.get_rank() == 0:
            breakpoint()
        return value

    call = threading.Thread(target=learner.run_on_workers, args=[enter_debugger], daemon=True)
    call.start()
    store = ray.experimental.internal_kv
    deadline = time.time() + 30
    while not (keys := store._internal_kv_list("RAY_PDB_", namespace="ray_pdb")) and time.time() < deadline:
        time.sleep(0.1)
    host, port = json.loads(store._internal_kv_get(keys[0], namespace="ray_pdb"))["pdb_address"].split(":")
    assert host in ("localhost", "127.0.0.1")
    with socket.create_connection((host, int(port)), timeout=30) as debugger:
        debugger.sendall(b"p value + 1\nc\n")
        assert any(line.strip().endswith("43") for line in debugger.makefile())
    call.join(30)
    assert not call.is_alive()


def test_workers_listen_only_on_loopback(learner):
    for pid in learner.run_on_workers(lambda _: os.getpid()):
        listening = {entry.laddr.ip for entry in psutil.Process(pid).net_connections() if entry.status == "LISTEN"}
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


def test_too_many_devices_are_rejected_immediately(cluster):
    with pytest.raises(InputError, match="needs 3 CPUs, but the cluster has 2"):
        RayLearner(tiny_policy, GRPOLoss(), ADAM, workers=3, device="cpu")
    with pytest.raises(InputError, match=r"needs 64 GPUs, but the cluster has \d"):
        RayLearner(tiny_policy, GRPOLoss(), ADAM, workers=64, device="cuda")


@pytest.mark.parametrize("reducer", [TokenMean(), SequenceMean(), ConstantLength(20)], ids=str)
def test_each_reducer_with_dropped_rows_left_padding_and_masked_nans(learner, reducer):
    def build_components():
        loss = GRPOLoss(reducer=reducer, kl_coef=0.1, drop_truncated=True).set_keys(advantage="custom")
        return (tiny_policy("gpt2"), None), loss

    batch = build_rollouts().apply(
        lambda values: torch.nn.functional.pad(values, (5, 0)) if values.ndim == 2 else values
    )
    batch["custom"] = batch.pop("advantage").where(batch["action_mask"], torch.nan)
    batch["reward"][4] = torch.nan
    assert_matches_unsharded(learner, build_components, batch)


@pytest.mark.parametrize("rows", [12, 0])
def test_a_step_with_no_action_warns_in_the_controller(learner, rows):
    batch = build_rollouts()[:rows]
    batch["action_mask"].zero_()
    with pytest.warns(UserWarning, match="No token is left"):
        metrics = learner.step(learner.score(batch))
    assert metrics.get("loss", 0) == metrics["grad_norm"] == 0
    assert all(map(math.isfinite, metrics.values()))


def test_in_bf16_dropout_is_off_and_small_updates_are_kept(learner):
    def run_step(worker):
        policy = TransformersWrapper(tiny_model(attention_dropout=0.5).bfloat16(), precision="bf16")
        meshes = get_meshes(worker, Parallel())
        local_learner = ShardedLearner(meshes, policy, GRPOLoss(kl_coef=0.1), partial(torch.optim.SGD, lr=1e-3))
        policy.train()
        metrics = local_learner.step(local_learner.score(build_rollouts()))
        return metrics, gather_full_tensor(get_trainable_state(policy)["model.model.layers.0.input_layernorm.weight"])

    for metrics, norm_weight in learner.run_on_workers(run_step):
        assert metrics["kl"] < 1e-3
        assert metrics["clip_ratio"] == 0
        assert norm_weight.dtype == torch.float32
        assert 0 < (norm_weight - 1).abs().max() < 2**-9


@pytest.mark.parametrize(
    ("weight_format", "lora", "parallel"),
    [
        ("checkpoint", False, Parallel()),
        ("checkpoint", False, Parallel(tensor=2)),
        ("checkpoint", True, Parallel()),
        ("wrapper", False, Parallel()),
        ("wrapper", True, Parallel()),
        ("adapter", True, Parallel()),
    ],
    ids=str,
)
def test_sharded_export_of_a_tied_model_matches_one_process(learner, weight_format, lora, parallel):
    def export_weights(worker):
        results = []
        for learner_class in Learner, partial(ShardedLearner, get_meshes(worker, parallel)):
            torch.manual_seed(0)
            model = tiny_model(tie_word_embeddings=True)
            local_learner = learner_class(TransformersWrapper(add_lora(model, 2) if lora else model), GRPOLoss(), SGD)
            local_learner.step(build_rollouts())
            files = dict(local_learner.iter_weight_files(weight_format, torch.float32))
            results.append({name: safetensors.torch.load(files[name]) for name in files if "safetensors" in name})
        return results

    unsharded, sharded = learner.run_on_workers(export_weights)[0]
    assert unsharded
    assert all(unsharded.values())
    torch.testing.assert_close(sharded, unsharded, atol=1e-5, rtol=0)


def test_sharded_adapters_with_token_rows_merge_and_resume_without_those_of_the_vision_tower(learner, tmp_path):
    source = save_multimodal_checkpoint(tmp_path / "gemma", "gemma3")
    file = tmp_path / "learner.pt"

    def train_and_resume(worker):
        meshes = get_meshes(worker, Parallel())
        learners = []
        for excluded in (None, ".*vision_tower.*"):
            torch.manual_seed(0)
            config = LoraConfig(
                target_modules="all-linear", exclude_modules=excluded, trainable_token_indices=[2, 9, 50]
            )
            policy = TransformersWrapper(get_peft_model(load_model(source), config))
            learners.append(ShardedLearner(meshes, policy, GRPOLoss(), partial(torch.optim.AdamW, lr=1e-2)))
        learners[0].step(build_rollouts())
        learners[0].save_file(file)
        torch.distributed.barrier()
        learners[1].load_file(file)
        for sharded_learner in learners:
            sharded_learner.step(build_rollouts())
        return [dict(sharded_learner.iter_checkpoint_tensors(torch.float32)) for sharded_learner in learners]

    expected, actual = learner.run_on_workers(train_and_resume)[0]
    torch.testing.assert_close(actual, expected)
    name = "language_model.model.embed_tokens.weight"
    changed_rows = (actual[name] != safetensors.torch.load_file(f"{source}/model.safetensors")[name]).any(1)
    assert changed_rows.nonzero().flatten().tolist() == [2, 9, 50]


def test_a_save_that_fails_after_the_shards_keeps_the_only_checkpoint(learner):
    class FullDisk:
        def state_dict(self):
            raise OSError("disk full")

    with Run("run", keep_checkpoints=1) as run:
        run.log(learner.step(learner.score(build_rollouts())))
        run.save(learner=learner)
        saved = learner.state_dict()["weights"]
        run.log(learner.step(learner.score(build_rollouts())))
        with pytest.raises(OSError, match="disk full"):
            run.save(learner=learner, disk=FullDisk())
        assert run.resume(learner=learner) == 1
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000001"]
    torch.testing.assert_close(learner.state_dict()["weights"], saved, atol=0, rtol=0)


def test_a_worker_timeout_raises_learner_lost(learner):
    learner.timeout = 1
    with pytest.raises(LearnerLost, match="not responded"):
        learner.run_on_workers(lambda worker: time.sleep(60))
    with pytest.raises(LearnerLost, match="Load a checkpoint"):
        learner.step(build_rollouts())
