import pytest

import rlmods
from rlmods import InputError
from rlmods.envs import ChatEnv, MathReward

ANSWERS = ["1", "", "3", "We leave this one to the reader", None, r"\frac{1}{", "7"]
ROWS = [{"prompt": f"Q{index}?", "answer": answer} for index, answer in enumerate(ANSWERS)]


def test_the_error_lists_every_row_and_the_option():
    with pytest.raises(InputError, match=r"4 of 7 rows: rows 2, 4-6\. .*invalid_references=drop") as raised:
        ChatEnv(ROWS, [MathReward()])
    assert "row 6: " in str(raised.value) and "unbalanced braces" in str(raised.value)


def test_a_long_list_of_rows_is_truncated():
    with pytest.raises(InputError, match=r"600 of 1400 rows: rows 2, 4, .* 1000 and 100 more\."):
        ChatEnv(ROWS[:2] * 600 + ROWS[:1] * 200, [MathReward()])


def test_dropped_rows_are_counted_and_never_sampled(model_dir):
    options = {"steps": 2, "prompts_per_step": 3, "group_size": 2, "max_new_tokens": 4}
    with pytest.warns(UserWarning, match="4 of 7 rows, which invalid_references=drop skips: rows 2, 4-6"):
        trainer = rlmods.train(model_dir, ROWS, reward="math", invalid_references="drop", **options)
    for step in (1, 2):
        path = trainer.run.folder / "rollouts" / f"step-{step:06}.jsonl"
        assert set(rlmods.load_batch(path)["prompt_id"].tolist()) == {0, 2, 6}


@pytest.mark.parametrize(
    ("rows", "message"),
    [(ROWS[3:6], "3 of 3 rows.*columns.answer"), ([{"prompt": "Q?", "result": "1"}], "needs the column 'answer'")],
)
def test_drop_does_not_hide_a_wrong_column(rows, message):
    with pytest.raises(InputError, match=message):
        ChatEnv(rows, [MathReward()], invalid_references="drop")


def test_an_unknown_policy_is_an_error():
    with pytest.raises(InputError, match="invalid_references must be one of error, drop"):
        ChatEnv(ROWS, invalid_references="keep")
