import gc
import threading
from functools import partial

import pytest
import torch
from fork_server import start_fork_server
from hypothesis import HealthCheck, settings
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from rlmods import Sampling, make_batch
from rlmods.collectors import AsyncCollector, Collector, WeightUpdater
from rlmods.envs import ChatEnv, Dialogue
from rlmods.testing import tiny_model, tiny_tokenizer
from rlmods.utils.concurrency import run_blocking

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start the long top-level files first, so that no worker is idle at the end of a parallel run."""
    items.sort(key=lambda item: item.path.parent.name != "test")


@pytest.fixture(scope="session", autouse=True)
def _freeze_imported_objects():
    """Exclude the millions of objects that collection has imported from every later garbage collection."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def smol_tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    tiny_model().save_pretrained(directory)
    tiny_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """SmolVLM's architecture and processor with random weights, for tiles of 32 pixels and 4 tokens."""
    name, directory = "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path_factory.mktemp("vlm")
    config, processor = AutoConfig.from_pretrained(name), AutoProcessor.from_pretrained(name, image_seq_len=4)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config.text_config.update(sizes | {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1})
    config.vision_config.update(sizes | {"image_size": 32, "patch_size": 4, "initializer_range": 0.1})
    processor.image_processor.size["longest_edge"] = 64
    processor.image_processor.max_image_size = {"longest_edge": 32}
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype="float32").save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def compute_reference_log_probs():
    """Return the reference for all scoring: the unmodified model's forward pass over the padded batch."""

    def compute(model, batch):
        tokens = batch["tokens"].to(model.device)
        logits = model(input_ids=tokens, attention_mask=batch["attention_mask"].to(model.device)).logits
        logits = logits[:, :-1].cpu() / batch.get("temperature", torch.ones(len(batch)))[:, None, None]
        chosen = logits.log_softmax(-1).gather(-1, batch["tokens"][:, 1:, None])[..., 0]
        return torch.nn.functional.pad(chosen, (1, 0)).where(batch["action_mask"], 0)

    return compute


@pytest.fixture(scope="session")
def assert_scores_match_model(compute_reference_log_probs):
    def check(policy, batch, tolerance=1e-4):
        weights = [weight for weight in policy.model.parameters() if weight.requires_grad]
        direction = torch.randn(batch["tokens"].shape, generator=torch.Generator().manual_seed(0))
        direction /= batch["action_mask"].sum().clamp(min=1)
        results = []
        for log_probs in policy(batch.copy())["log_probs"], compute_reference_log_probs(policy.model, batch):
            results.append(
                [log_probs, *torch.autograd.grad((log_probs * direction).sum(), weights, materialize_grads=True)]
            )
        for actual, expected in zip(*results, strict=True):
            # The pad token's embedding is zero, and the norm after it makes gradients in the thousands.
            torch.testing.assert_close(
                actual, expected, atol=tolerance * max(1, expected.abs().max().item() / 20), rtol=0
            )

    return check


@pytest.fixture(scope="session")
def _cluster():
    import ray

    from rlmods.cluster.actors import connect_to_ray

    with start_fork_server() as python_command:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAY_DEBUG", "legacy")
            patch.setenv("RAY_worker_niceness", "0")  # By default, the other pytest process starves the actors.
            patch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2}')
            if not torch.cuda.is_available():  # A fork cannot use CUDA.
                patch.setattr(ray, "init", partial(ray.init, runtime_env={"py_executable": python_command}))
            connect_to_ray()
        yield
        ray.shutdown()


@pytest.fixture(scope="module")
def cluster(_cluster, request):
    """Ray with two cores. Workers cannot import a test module, so its functions are pickled by value."""
    from ray import cloudpickle

    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture
def assert_episodes_are_exact(compute_reference_log_probs, monkeypatch):
    """Check endless chats on a truncated prompt, with an added start token, under a default and a lossy template."""

    def reply_forever(episode):
        yield
        while True:
            yield "Again"

    def check(sampler, model, tolerance=1e-4):
        default_template = tiny_tokenizer().chat_template
        lossy_template = default_template.replace(
            "message.content", "message.content if message.role == 'user' else '...'"
        )
        limits = {"max_prompt_tokens": 30, "overlong": "truncate", "max_turns": 3}
        sampling = {"temperature": 0.5, "max_new_tokens": 100, "end_tokens": range(3, 40)}
        for template in default_template, lossy_template:
            tokenizer = tiny_tokenizer(template)
            adds_start = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
            tokenizer.backend_tokenizer.post_processor = adds_start
            monkeypatch.setattr(sampler, "tokenizer", tokenizer)
            env = ChatEnv(["a long story " * 5 + "Why?"], [Dialogue(reply_forever)], **limits)
            with pytest.warns(UserWarning, match="will be truncated"):
                (batch,) = Collector(env, sampler, group_size=4, **sampling)
            assert tokenizer.decode(batch["tokens"][0, :30]) == "<s>user: story Why?</s>\nassistant: "
            assert ((batch["tokens"] == 1) & ~batch["action_mask"]).sum(1).tolist() == [1] * len(batch)
            assert (
                batch["turns"].max() == 3
                and batch["truncated"].all()
                and (len(batch) > 4) == (template == lossy_template)
            )
            torch.testing.assert_close(
                batch["sample_log_probs"], compute_reference_log_probs(model, batch), atol=tolerance, rtol=0
            )

    return check


@pytest.fixture(scope="session")
def assert_ignores_generation_config(compute_reference_log_probs):
    """Check a model whose generation config asks for top-k 1, and has more end tokens than the tokenizer."""

    def check(sampler, model, end_tokens, tolerance=1e-4):
        batch = sampler.generate("Hi", samples=64, max_new_tokens=32, seed=0)
        torch.testing.assert_close(
            batch["sample_log_probs"], compute_reference_log_probs(model, batch), atol=tolerance, rtol=0
        )
        completions = [tuple(row["tokens"][row["action_mask"]].tolist()) for row in batch]
        assert len(set(completions)) > 32 and {completion[-1] for completion in completions} & (set(end_tokens) - {2})
        for completion, truncated in zip(completions, batch["truncated"], strict=True):
            assert [token in end_tokens for token in completion] == [False] * (len(completion) - 1) + [not truncated]
        first, again, other = (sampler.generate("Hi", samples=2, max_new_tokens=32, seed=seed) for seed in (1, 1, 2))
        assert first["tokens"].tolist() == again["tokens"].tolist() != other["tokens"].tolist()

    return check


@pytest.fixture(scope="session")
def assert_turns_use_synced_weights(compute_reference_log_probs):
    """Check weight syncs between the turns of a chat, while the sampler holds its KV cache."""

    async def sample_turns(sampler, learner):
        tokens = list(range(3, 103))
        with sampler.conversation() as key:
            for _ in range(5):
                for weight in filter(lambda weight: weight.requires_grad, learner.policy.parameters()):
                    weight.data += 0.05 * torch.randn_like(weight)
                WeightUpdater(sampler)(learner)
                completion = await sampler.sample(tokens, Sampling(max_new_tokens=4, seed=0, conversation=key))
                batch = make_batch([tokens], [completion.tokens])
                expected = compute_reference_log_probs(learner.policy.model, batch)[batch["action_mask"]]
                assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
                tokens = [*tokens, *completion.tokens, 5]

    def check(sampler, learner):
        base = {name: weight.clone() for name, weight in learner.policy.named_parameters() if not weight.requires_grad}
        run_blocking(sample_turns(sampler, learner))
        assert all(torch.equal(learner.policy.get_parameter(name), weight) for name, weight in base.items())

    return check


@pytest.fixture(scope="session")
def assert_collection_terminates():
    """Check that collection stops at the end of the data, and when the consumer exits with requests in flight."""

    def check(sampler):
        options = {"prompts_per_step": 2, "group_size": 1}
        batches = AsyncCollector(ChatEnv(list("abcde")), sampler, max_new_tokens=2, **options)
        assert [len(batch) for batch in batches] == [2, 2, 1]
        for _ in AsyncCollector(ChatEnv(["a"]), sampler, steps=9, end_tokens=range(3, 12), **options):
            break
        assert not any(thread.name == "rlmods-collector" for thread in threading.enumerate())
        assert sampler.generate("a", max_new_tokens=1)["action_mask"].sum() == 1

    return check
