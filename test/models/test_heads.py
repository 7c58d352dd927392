from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM
from trl.experimental.gkd import GKDTrainer

from rlmods import ILQLHeads, InputError, Learner, TeacherKL, TransformersWrapper, ValueHead, make_batch
from rlmods.models import head_files
from rlmods.objectives import GAE, DistillationLoss, ILQLLoss, PPOLoss
from rlmods.testing import random_batch, tiny_model, tiny_policy, tiny_tokenizer

SGD = partial(torch.optim.SGD, lr=0.1)


def randomize_weights(head):
    for value in head.state_dict().values():
        if value.is_floating_point():
            value.normal_(std=0.3)
    return head


def create_ilql_policy(family="llama", **settings):
    return tiny_policy(family, heads={"ilql": randomize_weights(ILQLHeads(32, 259, width=8, **settings))})


def compute_reference_states(model, batch):
    """Return the hidden states and logits before each action, from transformers' forward pass."""
    output = model(batch["tokens"], attention_mask=batch["attention_mask"], output_hidden_states=True)
    precedes_action = batch["action_mask"].roll(-1, 1)
    return output.hidden_states[-1][precedes_action], output.logits[precedes_action]


def apply_mlp(head, hidden):
    state = torch.tanh(hidden * hidden.shape[1] / hidden.norm(p=1, dim=1, keepdim=True))
    return (state @ head.inner_weight.T + head.inner_bias).relu() @ head.weight.T + head.bias


def compute_all_q_values(heads, networks, hidden):
    return torch.stack([apply_mlp(head, hidden) @ heads.token_features.T for head in networks], -1)


def assert_same_values_and_gradients(actual, expected, module):
    weights = list(module.parameters())
    results = (
        [*outputs, *torch.autograd.grad(sum(map(torch.mean, outputs)), weights, materialize_grads=True)]
        for outputs in (actual, expected)
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("separate", [False, True])
def test_values_are_the_critics_output_before_each_action(separate):
    head = randomize_weights(ValueHead(32))
    critic = tiny_policy("gpt2", heads={"values": head})
    policy = tiny_policy(critic=critic) if separate else critic
    batch = random_batch()
    values = policy(batch.exclude("values"), request=["values"])["values"]
    assert not values[~batch["action_mask"]].any()
    assert_same_values_and_gradients(
        [values[batch["action_mask"]]], [head.layer(compute_reference_states(critic.model, batch)[0])[:, 0]], policy
    )


def test_ilql_heads_match_a_matmul_over_the_full_vocabulary():
    policy = create_ilql_policy()
    batch = random_batch()
    heads = policy.heads["ilql"]
    mask = batch["action_mask"]
    hidden = compute_reference_states(policy.model, batch)[0]
    action_indices = (torch.arange(mask.sum()), batch["tokens"][mask])
    q = compute_all_q_values(heads, heads.q, hidden)
    target = compute_all_q_values(heads, heads.targets, hidden.detach()).amin(-1)
    expected = [
        apply_mlp(heads.v, hidden)[:, 0],
        q[action_indices],
        target[action_indices],
        q.log_softmax(1)[action_indices],
    ]
    policy(batch, request=["q_values"])
    assert_same_values_and_gradients([batch[key][mask] for key in heads.out_keys], expected, policy)


def test_tokens_with_one_embedding_have_the_same_features():
    model = tiny_model()
    model.lm_head.weight.data[7] = model.lm_head.weight.data[9]
    features = TransformersWrapper(model, heads={"ilql": ILQLHeads(32, 259, width=8)}).heads["ilql"].token_features
    torch.testing.assert_close(features[7], features[9])
    torch.testing.assert_close(features.T @ features / 259, torch.tensor([1 / 8] * 8 + [1]).diag())


def test_target_networks_are_soft_updated_and_checkpointed():
    policy = create_ilql_policy(target_rate=0.25, target_every=2)
    learner = Learner(policy, ILQLLoss(), SGD)
    target = policy.heads["ilql"].targets[1]
    online = policy.heads["ilql"].q[1]
    initial_weight = target.weight.clone()
    learner.step(random_batch())
    assert torch.equal(target.weight, initial_weight)
    learner.step(random_batch())
    torch.testing.assert_close(target.weight, 0.75 * initial_weight + 0.25 * online.weight)
    restored_policy = create_ilql_policy()
    Learner(restored_policy, ILQLLoss(), SGD).load_state_dict(learner.state_dict())
    torch.testing.assert_close(restored_policy.state_dict(), policy.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_guided_sampling_follows_the_formula(family):
    policy = create_ilql_policy(family, guidance=2.0, top_k=5)
    batch = policy.generate(["Hi", "Hello"], samples=4, max_new_tokens=6, temperature=0.7, seed=0)
    heads = policy.heads["ilql"]
    hidden, logits = compute_reference_states(policy.model, batch)
    advantage = compute_all_q_values(heads, heads.targets, hidden).amin(-1) - apply_mlp(heads.v, hidden)
    top_scores, tokens = (logits.log_softmax(-1) + 2 * advantage).topk(5)
    expected = (top_scores / 0.7).log_softmax(-1)[tokens == batch["tokens"][batch["action_mask"]][:, None]]
    torch.testing.assert_close(batch["sample_log_probs"][batch["action_mask"]], expected, atol=1e-3, rtol=0)

    greedy = policy.generate("Hi", max_new_tokens=6, temperature=0)
    prompt = greedy["tokens"][~greedy["action_mask"]][None]
    assert torch.equal(policy.transformers_generate(input_ids=prompt, max_new_tokens=6), greedy["tokens"])


def test_heads_are_saved_and_loaded_and_transformers_ignores_them():
    policy = create_ilql_policy(guidance=3.0)
    policy.save_pretrained("out")
    loaded = TransformersWrapper.from_pretrained("out")
    torch.testing.assert_close(loaded.state_dict(), policy.state_dict(), atol=0, rtol=0)
    assert loaded.heads["ilql"].guidance == 3
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("out").state_dict(), policy.model.state_dict())
    tiny_policy().save_pretrained("out")
    assert TransformersWrapper.from_pretrained("out").guide is None


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_exact_kl_matches_trl(family):
    student = tiny_policy()
    teacher = tiny_policy(family, seed=1)
    batch = random_batch(16, 4)
    for key in ("tokens", "action_mask", "attention_mask"):
        batch[key][1] = batch[key][0]
    student.add_head("teacher_kl", TeacherKL(teacher))
    student.model.config.vocab_size = 2**20  # As for a large vocabulary, the positions take several chunks.
    actual = DistillationLoss(exact=True)(student(batch.set("temperature", torch.full([64], 0.8)), ["teacher_kl"]))
    logits = [compute_reference_states(wrapper.model, batch)[1][None] for wrapper in (student, teacher)]
    labels = batch["tokens"][batch["action_mask"]][None]
    expected = GKDTrainer.generalized_jsd_loss(logits[0], logits[1].detach(), labels, beta=1, temperature=0.8)
    assert_same_values_and_gradients([actual["loss"]], [expected], student)


def test_a_teacher_with_a_different_vocabulary_is_rejected(smol_tokenizer):
    with pytest.raises(InputError, match="teacher has another vocabulary"):
        tiny_policy(heads={"teacher_kl": TeacherKL(TransformersWrapper(tiny_model(), smol_tokenizer))})


def test_the_error_for_missing_values_names_the_value_head():
    learner = Learner(tiny_policy(), PPOLoss(), SGD, score_keys=GAE().in_keys)
    with pytest.raises(InputError, match=r"'values'.*ValueHead"):
        learner.score(random_batch())


@pytest.mark.parametrize("exact", [False, True])
def test_a_student_learns_to_avoid_padding_ids_that_its_teacher_lacks(exact):
    student = TransformersWrapper(tiny_model(vocab_size=320), tiny_tokenizer())
    teacher = tiny_policy(seed=1)
    if exact:
        student.add_head("teacher_kl", TeacherKL(teacher))
    optimizer = partial(torch.optim.Adam, lr=1e-2)
    learner = Learner(student, DistillationLoss(exact=exact), optimizer, reference=None if exact else teacher)
    padding_counts = []
    for step in range(15):
        batch = student.generate("Hi", samples=16, max_new_tokens=8, seed=step)
        padding_counts.append(int((batch["tokens"] >= 259).sum()))
        assert learner.step(learner.score(batch))["kl"] > 0
    assert padding_counts[0] > 10 and padding_counts[-1] < padding_counts[0] / 2


def test_a_reference_scores_the_other_tokens_of_a_row_with_a_padding_id():
    student = TransformersWrapper(tiny_model(vocab_size=320), tiny_tokenizer())
    teacher = tiny_policy(seed=1)
    scored = Learner(student, DistillationLoss(), SGD, reference=teacher).score(make_batch([[5]], [[6, 300, 7]]))
    expected = teacher.log_probs(make_batch([[5]], [[6, 0, 7]]))
    expected[0, 2] = -30
    torch.testing.assert_close(scored["ref_log_probs"], expected)


@pytest.mark.parametrize("status", [404, 403])
def test_only_a_404_from_the_hub_means_that_a_model_has_no_heads(status, monkeypatch):
    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            head_files, "hf_hub_download", partial(hf_hub_download, endpoint=endpoint, cache_dir="cache")
        )
        if status == 404:
            assert head_files.load_heads("someone/model") == {}
        else:
            with pytest.raises(InputError, match="has trained heads"):
                head_files.load_heads("someone/model")
        server.shutdown()
