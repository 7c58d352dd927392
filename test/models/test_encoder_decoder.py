import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from rlmods import History, TransformersWrapper, make_batch
from rlmods.collectors import Collector, DatasetCollector
from rlmods.envs import ChatEnv, Transform
from rlmods.models.trainable import add_lora
from rlmods.objectives import SFTLoss
from rlmods.testing import ENCODER_DECODERS, check_sampler, random_batch, tiny_model, tiny_policy


def compute_reference_log_probs(model, batch):
    """Score each row separately by passing `labels`, which the model shifts itself."""
    values = []
    for row in batch.unbind(0):
        prompt = row["tokens"][row["attention_mask"] & ~row["action_mask"]]
        completion = row["tokens"][row["action_mask"]]
        logits = model(input_ids=prompt[None], labels=completion[None]).logits[0]
        values.append(logits.log_softmax(-1)[torch.arange(len(completion)), completion])
    return torch.cat(values)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_log_probs_and_gradients_match_transformers(family, lora, checkpointing):
    model = add_lora(tiny_model(family), 2) if lora else tiny_model(family)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    policy = TransformersWrapper(model, gradient_checkpointing=checkpointing)
    batch = random_batch()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    outputs = policy(batch)["log_probs"][batch["action_mask"]], compute_reference_log_probs(model, batch)
    results = ([output, *torch.autograd.grad(output.mean(), weights, materialize_grads=True)] for output in outputs)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_each_distinct_prompt_is_encoded_once():
    policy = tiny_policy("t5")
    row_counts = []
    policy.model.encoder.register_forward_hook(lambda _, __, output: row_counts.append(len(output[0])))
    policy(random_batch(3, 4))
    assert row_counts == [3]


def test_encoder_mask_assigns_a_forced_prefix_to_the_decoder():
    policy = tiny_policy("t5")
    unforced = make_batch([[5, 6]], [[7, 8, 9]])
    forced = make_batch([[5, 6, 7]], [[8, 9]], encoder_mask=[[True, True, False, False, False]])
    torch.testing.assert_close(policy(forced)["log_probs"][0, 3:], policy(unforced)["log_probs"][0, 3:])


@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_the_sampler_satisfies_the_contract(family):
    check_sampler(policy := tiny_policy(family), scorer=policy)


def test_each_turn_is_a_row_that_is_scored_as_it_was_sampled():
    class AskAgain(Transform):
        def on_turn(self, episode):
            if len(episode["history"]) == 2:
                episode["history"].append("user", "Again")

    policy = tiny_policy("t5")
    (batch,) = Collector(ChatEnv(["Hi"], [AskAgain()]), policy, group_size=2, end_tokens=range(0, 259, 2))
    assert batch["episode_id"].tolist() == [0, 0, 1, 1]
    torch.testing.assert_close(policy(batch)["log_probs"], batch["sample_log_probs"], atol=1e-4, rtol=0)


def test_flan_t5_completions_and_loss_match_transformers():
    policy = TransformersWrapper.from_pretrained("google/flan-t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    tokenizer = policy.tokenizer
    prompts = ["Translate to German: How old are you?", "Name a colour."]
    completions = ["Wie alt bist du?", "red"]
    inputs = tokenizer(prompts, text_target=completions, padding=True, return_tensors="pt")
    labels = inputs.pop("labels")
    expected = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=12), skip_special_tokens=True)
    sampled = policy.generate(prompts, max_new_tokens=12, temperature=0)
    assert [History(chat).completion for chat in sampled["history"]] == expected

    rows = [{"prompt": prompt, "completion": text} for prompt, text in zip(prompts, completions, strict=True)]
    (batch,) = DatasetCollector(rows, policy)
    expected_loss = model(**inputs, labels=labels.masked_fill(labels == tokenizer.pad_token_id, -100)).loss
    torch.testing.assert_close(SFTLoss()(policy(batch))["loss"], expected_loss, atol=1e-4, rtol=0)

    policy.save_pretrained("out")
    torch.testing.assert_close(
        AutoModelForSeq2SeqLM.from_pretrained("out")(**inputs, labels=labels).logits,
        model(**inputs, labels=labels).logits,
    )
