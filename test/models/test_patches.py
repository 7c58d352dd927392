"""Patches are temporary, and with `RLMODS_PATCHES=off` the model runs transformers' unmodified code."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from rlmods import ClassifierWrapper, InputError, Learner, TransformersWrapper, ValueHead
from rlmods.models.patches import are_patches_enabled, install_liger_kernels
from rlmods.models.trainable import add_lora
from rlmods.objectives import GRPOLoss
from rlmods.testing import random_batch, tiny_model, tiny_policy, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:This CPU has no bf16")


@pytest.fixture
def set_switch(monkeypatch):
    def set_value(value):
        monkeypatch.setenv("RLMODS_PATCHES", value)
        are_patches_enabled.cache_clear()

    yield set_value
    are_patches_enabled.cache_clear()


def get_patchable_state(model):
    """Return everything that a patch can change, by the type of patch."""
    modules = list(model.modules())
    return {
        "forward": ["forward" in vars(module) for module in modules],
        "parameters": [id(weight) for weight in model.parameters()],
        "attention": model.config._attn_implementation,
        "hooks": [(len(module._forward_hooks), len(module._forward_pre_hooks)) for module in modules],
        "classes": [type(module) for module in modules],
        "sparse": [vars(module).get("sparse") for module in modules],
    }


def find_applied_patches(model, precision):
    """Sample and train. Return the types of patch that were active in a forward pass, and those that remain."""
    states = []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: states.append(get_patchable_state(model)))
    original_state = get_patchable_state(model)
    policy = TransformersWrapper(model, tiny_tokenizer(), precision=precision)
    policy.generate("Hi", samples=2, max_new_tokens=3, seed=0)
    metrics = Learner(policy, GRPOLoss(), partial(torch.optim.SGD, lr=1e-2)).step(random_batch())
    assert metrics["grad_norm"] > 0

    def find_changes(states):
        return {name for state in states for name in state if state[name] != original_state[name]}

    return find_changes(states), find_changes([get_patchable_state(model)])


def test_patches_are_applied_only_during_a_call(set_switch):
    set_switch("on")
    active, remaining = find_applied_patches(tiny_model(), "bf16")
    assert active == {"forward", "parameters", "attention", "hooks", "sparse"}
    assert not remaining


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("variant", ["large linear layers", "gelu", "lora with trainable tokens"])
def test_the_switch_disables_every_patch(set_switch, variant, precision):
    set_switch("off")
    model = tiny_model("gpt2") if variant == "gelu" else tiny_model(intermediate_size=2048)
    if variant == "lora with trainable tokens":
        tokenizer = tiny_tokenizer()
        model.get_output_embeddings().weight.data[tokenizer.eos_token_id] = 0
        model = add_lora(model, 2, tokenizer=tokenizer)
        assert model.peft_config["default"].trainable_token_indices
    assert find_applied_patches(model, precision) == (set(), set())


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_tokens_log_probs_and_gradients_do_not_depend_on_the_switch(set_switch, family):
    results = []
    for value in ("on", "off"):
        set_switch(value)
        policy = tiny_policy(family)
        batch = policy(policy.generate(["Hi", "Hello"], samples=2, max_new_tokens=4, seed=0))
        gradients = torch.autograd.grad(batch["log_probs"].mean(), list(policy.parameters()), materialize_grads=True)
        results.append([batch["tokens"], batch["sample_log_probs"], batch["log_probs"], *gradients])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert policy.path == "plain"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_classifier_scores_do_not_depend_on_the_switch(set_switch, family):
    model = AutoModelForSequenceClassification.from_config(tiny_model(family, num_labels=1).config)
    scores = []
    for value, expected_path in (("on", "tree"), ("off", "plain")):
        set_switch(value)
        classifier = ClassifierWrapper(model)
        assert classifier.path == expected_path
        scores.append(classifier(random_batch())["scores"])
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


def test_features_that_require_a_patch_are_rejected(set_switch):
    set_switch("off")
    with pytest.raises(InputError, match=r"gradient_checkpointing=True.*RLMODS_PATCHES=off"):
        tiny_policy(gradient_checkpointing=True)
    with pytest.raises(InputError, match="RLMODS_PATCHES=off"):
        tiny_policy(heads={"values": ValueHead(32)})
    with pytest.raises(InputError, match=r"'liger'.*RLMODS_PATCHES=off"):
        install_liger_kernels(tiny_model())


def test_an_unknown_switch_value_is_rejected(set_switch):
    set_switch("false")
    with pytest.raises(InputError, match="RLMODS_PATCHES"):
        tiny_policy()
