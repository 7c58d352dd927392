import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, pad

from rlmods import History, InputError, cat_batches, load_batch, make_batch, save_batch
from rlmods.core.batch import compute_episode_returns, stack_objects, stack_rows
from rlmods.core.records import from_json_lines, to_json_lines
from rlmods.testing.strategies import batches


def build_text_batch(*texts, width=1):
    return make_batch([[1]] * len(texts), [[2] * width] * len(texts)).set("text", stack_objects(texts))


def test_make_batch_pads_on_the_right():
    batch = make_batch([[1, 2], [3]], [[4, 0], []], reward=[1.0, 0.0])
    assert batch["tokens"].tolist() == [[1, 2, 4, 0], [3, 0, 0, 0]]
    assert batch["attention_mask"].int().tolist() == [[1, 1, 1, 1], [1, 0, 0, 0]]
    assert batch["action_mask"].int().tolist() == [[0, 0, 1, 1], [0, 0, 0, 0]]


def test_text_is_preserved_by_cat_gather_stack_and_pad():
    assert cat_batches([build_text_batch("a", "a"), build_text_batch("b", "b", width=3)])["text"] == list("aabb")
    assert torch.cat([build_text_batch("a", "a"), build_text_batch("b", "b")])["text"] == list("aabb")
    assert build_text_batch("a", "b", "c").gather(0, torch.tensor([2, 0, 1]))["text"] == list("cab")
    assert stack_rows([build_text_batch("a")[0], build_text_batch("b", width=4)[0]])["text"] == list("ab")
    assert pad(build_text_batch("a", "b"), [0, 1])["text"][:2] == list("ab")


def test_indexed_rows_do_not_share_text():
    source = build_text_batch("a", "b")
    indexed = source[[0, 0, 1]]
    indexed[0] = build_text_batch("z")[0]
    assert (indexed["text"], source["text"]) == (list("zab"), list("ab"))


def test_a_reward_that_some_rows_lack_is_missing_not_zero():
    batch = stack_rows([TensorDict({("rewards", "a"): 1}), TensorDict({("rewards", "b"): 0.5})])
    assert batch["rewards", "a"][0] == 1 and batch["rewards", "a"][1].isnan()


def test_cat_rejects_batches_with_missing_log_probs():
    scored = build_text_batch("a").set("old_log_probs", torch.zeros(1, 2))
    with pytest.raises(InputError, match="old_log_probs"):
        cat_batches([scored, build_text_batch("b")])


def test_a_return_sums_over_the_rows_of_an_episode():
    batch = make_batch([[1]] * 3, [[2]] * 3, episode_id=[7, 3, 7], reward=[1.0, 2.0, 1.0])
    batch["token_rewards"] = torch.tensor([[0, 0.5], [0, 0], [0, 0.25]])
    assert compute_episode_returns(batch).tolist() == [2.0, 1.75]


@given(batches())
def test_records_round_trip_every_value(batch):
    batch["noise"] = torch.randn(*batch["tokens"].shape, 2)
    assert (from_json_lines(to_json_lines(batch)) == batch).all()


@given(st.lists(st.tuples(st.floats(width=32), st.sampled_from([1, 1, 3, 40])), min_size=1, max_size=30))
def test_run_length_and_base64_encodings_are_lossless(runs):
    values = torch.tensor([value for value, count in runs for _ in range(count)])[None]
    batch = TensorDict(floats=values, doubles=values.double(), flags=values > 0, batch_size=[1])
    batch["counts"] = batch["flags"].cumsum(1)
    torch.testing.assert_close(
        from_json_lines(to_json_lines(batch)).to_dict(), batch.to_dict(), atol=0, rtol=0, equal_nan=True
    )


def test_a_rollout_takes_under_15_bytes_per_token_excluding_text():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(150_000, (8, 662), generator=generator)
    batch = make_batch(tokens[:, :150].tolist(), tokens[:, 150:].tolist())
    batch["sample_log_probs"] = -torch.rand(tokens.shape, generator=generator) * batch["action_mask"]
    batch["advantage"] = torch.randn(8, 1, generator=generator) * batch["action_mask"]
    batch["policy_version"] = 17 * batch["action_mask"]
    save_batch(batch, "rollouts.jsonl")
    assert Path("rollouts.jsonl").stat().st_size < 15 * tokens.numel() and (load_batch("rollouts.jsonl") == batch).all()


def test_rollout_format_2_loads_exactly():
    batch = load_batch(Path(__file__).parents[1] / "fixtures/format_2/rollouts.jsonl")
    assert batch["tokens"].tolist() == [list(range(3, 43))]
    assert batch["action_mask"].tolist() == [[False] * 10 + [True] * 30]
    assert torch.equal(batch["sample_log_probs"], -torch.arange(40.0) / 7 * batch["action_mask"])
    assert torch.equal(batch["advantage"], 0.3 * batch["action_mask"])


def test_a_saved_slice_loads_in_a_new_process():
    batch = cat_batches([build_text_batch("é\u2028", "b"), build_text_batch("c", width=5)])
    batch["a/b"] = torch.tensor([1.5, math.nan, 3])
    batch["rewards", "x"] = torch.tensor([1.0, 2, 3])
    batch["history"] = stack_objects([History("hi", tools=[{"name": "f"}])] * 3)
    save_batch(batch[:2], "slice.jsonl")
    code = "b = __import__('rlmods').load_batch('slice.jsonl'); print(ascii([b['text'], b['a/b'], b['tokens'].shape]))"
    stdout = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert stdout.strip() == ascii([batch[:2]["text"], batch[:2]["a/b"], torch.Size([2, 6])])
    loaded = load_batch("slice.jsonl")
    assert loaded["history"] == batch["history"][:2] and loaded["rewards", "x"].tolist() == [1, 2]


def test_rollouts_of_a_later_format_are_rejected():
    Path("new.jsonl").write_text(json.dumps({"_format": 99}))
    with pytest.raises(InputError, match="format 99"):
        load_batch("new.jsonl")


def test_cat_fills_a_missing_metric_with_nan():
    without_metric = make_batch([[5]], [[6]])
    with_metric = make_batch([[5]], [[6]]).set(("metrics", "rare"), torch.ones(1))
    assert cat_batches([without_metric, with_metric])["metrics", "rare"].isnan().tolist() == [True, False]


def test_cat_fills_a_missing_dropped_key_with_false():
    dropped = make_batch([[5]], [[6]], dropped=[True])
    assert cat_batches([make_batch([[5]], [[6]]), dropped])["dropped"].tolist() == [False, True]
