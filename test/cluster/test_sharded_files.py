"""Workers read and write only their own part of a model's files."""

import gc
import json
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from multimodal_checkpoints import save_multimodal_checkpoint
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from rlmods import InputError, Learner, Parallel, RayLearner, TransformersWrapper
from rlmods.distributed.mesh import DeviceMeshes
from rlmods.kernels.device_memory import trim_host_heap
from rlmods.learners.sharded import ShardedLearner
from rlmods.models.lazy_weights import LazyWeight, load_lazily
from rlmods.models.loading import load_model
from rlmods.models.trainable import add_lora
from rlmods.objectives import SFTLoss
from rlmods.testing import random_batch, tiny_model, tiny_tokenizer

SGD = partial(torch.optim.SGD, lr=0.1)


@pytest.fixture(scope="module")
def learner(cluster, tmp_path_factory):
    model_dir = save_model(tmp_path_factory.mktemp("model"), tiny_model())
    with RayLearner(model_dir, SFTLoss(), SGD, workers=2, timeout=120) as learner:
        yield learner


def save_model(directory, model):
    model.save_pretrained(directory)
    tiny_tokenizer().save_pretrained(directory)
    return str(directory)


def get_meshes(worker, parallel):
    meshes = vars(worker).setdefault("test_meshes", {})
    if parallel not in meshes:
        meshes[parallel] = DeviceMeshes(parallel, worker.device)
    return meshes[parallel]


def read_directory(directory):
    """Return the tensors of all safetensors files, and the content of each JSON file but the index."""
    tensors = {name: value for file in directory.glob("*.safetensors") for name, value in load_file(file).items()}
    configs = {file.name: json.loads(file.read_text()) for file in directory.glob("*.json") if "index" not in file.name}
    configs.get("adapter_config.json", {}).get("target_modules", []).sort()
    return tensors, configs


class MemoryMonitor(TorchDispatchMode):
    """Records the peak growth of the private resident set, which excludes the page cache, after each operator.

    `read_bytes` counts the bf16 tensors that are cast. For a bf16 file and a float32 model, those are the file's reads.
    """

    def __init__(self):
        super().__init__()
        gc.collect()
        trim_host_heap()
        self._initial_bytes = self._get_private_bytes()
        self.peak_bytes = self.read_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if LazyWeight in types:  # It reduces the operator to those on plain tensors, which this mode then receives.
            return NotImplemented
        result = operator(*args, **kwargs or {})
        if str(operator) == "aten._to_copy.default" and args[0].dtype == torch.bfloat16:
            self.read_bytes += args[0].nbytes
        if getattr(result, "nbytes", 0) >= 2**18:
            self.peak_bytes = max(self.peak_bytes, self._get_private_bytes() - self._initial_bytes)
        return result

    def _get_private_bytes(self):
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared


@pytest.mark.parametrize(
    ("family", "parallel", "lora_targets", "merge"),
    [
        ("llama", Parallel(tensor=2), None, True),
        ("llama", Parallel(), ["q_proj", "embed_tokens"], True),
        ("llama", Parallel(), ["q_proj"], False),
        ("mixtral", Parallel(), None, True),
        ("mixtral", Parallel(expert=2), None, True),
        ("qwen3_5", Parallel(), ["all-linear"], True),
    ],
    ids=str,
)
def test_lazy_loading_and_sharded_saving_match_one_process(learner, tmp_path, family, parallel, lora_targets, merge):
    if family == "qwen3_5":
        source = save_multimodal_checkpoint(tmp_path / "source", family)
    else:
        source = save_model(tmp_path / "source", tiny_model(family, tie_word_embeddings=family == "llama").bfloat16())

    def build_policy():
        torch.manual_seed(0)
        model = load_model(source)
        return TransformersWrapper(add_lora(model, 2, targets=lora_targets) if lora_targets else model)

    def train_and_save(worker):
        with load_lazily():
            local_learner = ShardedLearner(get_meshes(worker, parallel), build_policy(), SFTLoss(), SGD)
        local_learner.step(random_batch(groups=1))
        local_learner.save_pretrained(tmp_path / "actual", merge)
        return local_learner.policy.path, local_learner.state_dict()["frozen"]

    unsharded = Learner(build_policy(), SFTLoss(), SGD)
    unsharded.step(random_batch(groups=1))
    unsharded.policy.save_pretrained(tmp_path / "expected", merge)
    assert learner.run_on_workers(train_and_save) == [("tree", unsharded.state_dict()["frozen"])] * 2
    (tensors, configs), (expected_tensors, expected_configs) = map(
        read_directory, [tmp_path / "actual", tmp_path / "expected"]
    )
    assert expected_tensors and configs == expected_configs
    torch.testing.assert_close(tensors, expected_tensors, atol=1e-6, rtol=0)


def test_no_worker_holds_the_whole_model_to_load_or_to_save_it(learner, tmp_path):
    model = tiny_model("mixtral", hidden_size=256, intermediate_size=512, num_hidden_layers=16).bfloat16()
    model_bytes = 4 * model.num_parameters()
    source = save_model(tmp_path / "source", model)
    output_dir = tmp_path / "output"
    save_model(output_dir, tiny_model())  # Its single file would take precedence over the new index.

    def load_and_save(worker):
        meshes = get_meshes(worker, Parallel())
        with MemoryMonitor() as loading, load_lazily():
            local_learner = ShardedLearner(meshes, TransformersWrapper.from_pretrained(source), SFTLoss(), SGD)
        with MemoryMonitor() as saving:
            local_learner.save_pretrained(output_dir)
        return loading.read_bytes, loading.peak_bytes, saving.peak_bytes

    for read_bytes, loading_bytes, saving_bytes in learner.run_on_workers(load_and_save):
        assert read_bytes == pytest.approx(model_bytes / 4, rel=0.01)  # Half of the bf16 file.
        assert 0.4 * model_bytes < loading_bytes < 0.8 * model_bytes  # The shards are half of the model.
        assert saving_bytes < 0.8 * model_bytes  # One file is a quarter, and a few layers are in flight.
    torch.testing.assert_close(load_model(output_dir).state_dict(), model.float().state_dict(), atol=0, rtol=0)


def test_a_save_that_fails_on_one_rank_keeps_the_workers(learner, tmp_path):
    (tmp_path / "adapter_config.json").touch()
    with pytest.raises(InputError, match="cannot share a directory"):
        learner.save_pretrained(tmp_path)
    assert learner.run_on_workers(lambda _: dist.get_rank()) == [0, 1]


def test_a_lazy_weight_cannot_be_modified(model_dir):
    with load_lazily():
        weight = load_model(model_dir).get_input_embeddings().weight
    with pytest.raises(InputError, match="lazy_loading=True"):
        weight.data.mul_(2)
