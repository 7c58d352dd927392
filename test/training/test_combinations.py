"""Each combination of recipe, sampler, collector, learner, LoRA and precision trains, or is rejected before loading.

RLMODS_DRAWS=N samples N combinations that include Ray workers, and vLLM if installed. Each takes up to a minute.
"""

import os
from importlib.util import find_spec

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmods
from rlmods import InputError
from rlmods.recipes.registry import RECIPE_SUMMARIES
from rlmods.testing import tiny_model, tiny_tokenizer

EXTENDED_EXAMPLE_COUNT = int(os.environ.get("RLMODS_DRAWS", 0))
OFFLINE_ROWS = {
    "sft": [{"completion": "ab"}, {"completion": "cd"}],
    "dpo": [{"chosen": "ab", "rejected": "12"}],
    "reward_model": [{"chosen": "ab", "rejected": "12"}],
    "prm": [{"completions": ["ab", "12"], "labels": [True, False]}],
    "ilql": [{"completion": "ab", "reward": 1}, {"completion": "12", "reward": 0}],
}


def compute_checksums(completions):
    return [sum(text.encode()) % 97 for text in completions]


@pytest.fixture(scope="module")
def model_dirs(tmp_path_factory):
    directories = [tmp_path_factory.mktemp("tiny") for _ in range(2)]
    for seed, directory in enumerate(directories):
        tiny_model(seed=seed, hidden_size=128).save_pretrained(directory)  # vLLM has no kernel for smaller heads.
        tiny_tokenizer().save_pretrained(directory)
    return list(map(str, directories))


@settings(max_examples=EXTENDED_EXAMPLE_COUNT or 60)
@given(st.randoms(use_true_random=True))
def test_a_random_combination_trains_or_is_rejected_before_any_model_loads(model_dirs, rng):
    recipe = rng.choice(sorted(RECIPE_SUMMARIES.keys() - {"gym_ppo"}))
    may_use_vllm = recipe in OFFLINE_ROWS or (EXTENDED_EXAMPLE_COUNT and find_spec("vllm"))
    options = {
        "recipe": recipe,
        "sampler": rng.choice(["local", "vllm"]) if may_use_vllm else "local",
        "max_staleness": rng.choice([0, 0, 1]),
        "workers": rng.choice([0, 1, 2]) if EXTENDED_EXAMPLE_COUNT else 0,
        "lora": {"rank": rng.choice([None, 8])},
        "precision": rng.choice(["fp32", "bf16"]),
    }
    print(options)
    options |= {
        "steps": 2,
        "progress": False,
        "dataset": [{"prompt": "Hi.", **row} for row in OFFLINE_ROWS.get(recipe, [{}])],
    }
    if recipe not in OFFLINE_ROWS:
        options |= {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 4, "cache_gb": 0.2}
        options |= {"teacher": model_dirs[1]} if recipe == "distill" else {"reward_fn": compute_checksums}
    try:
        records = rlmods.train(model_dirs[0], **options).metrics
    except InputError as error:
        with pytest.raises(InputError) as error_without_model:
            rlmods.train("./no-such-model", **options)
        assert str(error_without_model.value) == str(error)
    else:
        assert [record["step"] for record in records] == [1, 2] and all(record["grad_norm"] > 0 for record in records)
