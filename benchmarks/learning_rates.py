"""Compares learning rates for LoRA with full training at a recipe's default rate, and prints a Markdown table."""

import argparse
import random
import re
import tempfile

import rlmods
from rlmods.recipes.options import build_config
from rlmods.testing import tiny_model, tiny_tokenizer

ONLINE_RECIPES = ("grpo", "ppo")
METRICS = dict.fromkeys(["sft", "dpo", "reward_model"], "eval/loss") | dict.fromkeys(ONLINE_RECIPES, "eval/reward/mean")
TINY_CONFIG = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
"""Two layers of SmolLM2-135M's width, on which the ratio of suitable rates for LoRA and full training depends."""
EVAL_ROW_COUNT = 48


def score_answer(completions, answer, truncated):
    """Return 1 for each completion that is not truncated and whose last number is the answer."""
    return [
        not is_truncated and re.findall(r"\d+", completion)[-1:] == [str(expected)]
        for completion, expected, is_truncated in zip(completions, answer, truncated, strict=True)
    ]


def score_letters(completions):
    """Return the fraction of a 4-byte completion that is letters. A random model scores about 0.2."""
    return [len(re.findall("[A-Za-z]", completion)) / 4 for completion in completions]


def build_row(recipe, first, second):
    """Return an addition task in the data format of `recipe`."""
    prompt = f"What is {first} + {second}?"
    if recipe in ONLINE_RECIPES:
        return {"prompt": prompt, "answer": first + second}
    if recipe == "sft":
        return {"prompt": prompt, "completion": f"Sum => {first + second}"}
    return {"prompt": prompt, "chosen": f"Sum => {first + second}", "rejected": f"It is {first + second}."}


def build_task(arguments):
    """Return the model, the data and the options of a run."""
    if arguments.tiny:
        model = tiny_model(initializer_range=0.02, **TINY_CONFIG)
        options = {"reward_fn": score_letters, "max_new_tokens": 4, "eval_samples": 256, "eval_temperature": 1}
        return options | {
            "model": model,
            "tokenizer": tiny_tokenizer(None),
            "dataset": ["a"] * 64,
            "eval_dataset": ["a"],
        }
    operands = [(first, second) for first in range(2, 31) for second in range(first, 31)]
    random.Random(0).shuffle(operands)
    rows = [build_row(arguments.recipe, *pair) for pair in operands]
    task = {"model": arguments.model, "dataset": rows[EVAL_ROW_COUNT:]}
    if arguments.recipe in ONLINE_RECIPES:
        return task | {"eval_dataset": rows[:EVAL_ROW_COUNT], "reward_fn": score_answer, "max_new_tokens": 24}
    return task | {"eval_dataset": rows[:12], "batch_size": 4}


def measure_run(arguments, rank, learning_rate):
    """Train, and return the learning rate and the held-out metric before and after. None selects the default rate."""
    with tempfile.TemporaryDirectory() as output_dir:
        records = rlmods.train(
            recipe=arguments.recipe,
            steps=arguments.steps,
            lora={"rank": rank},
            optimizer={"lr": learning_rate} if learning_rate else {},
            output_dir=output_dir,
            save_every=0,
            progress=False,
            **build_task(arguments),
        ).metrics
    return records[1]["lr"], records[0][METRICS[arguments.recipe]], records[-1][METRICS[arguments.recipe]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=METRICS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--tiny", action="store_true", help="grpo or ppo: teach a random two-layer model to emit letters"
    )
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16])
    parser.add_argument("--factors", type=float, nargs="+", default=[1, 0, 100], help="times the full rate; 0: default")
    arguments = parser.parse_args()
    if arguments.tiny and arguments.recipe not in ONLINE_RECIPES:
        parser.error("--tiny requires grpo or ppo")
    full_rate = build_config({"recipe": arguments.recipe}).optimizer.lr
    settings = [(None, 1), *((rank, factor) for rank in arguments.ranks for factor in arguments.factors)]
    print(f"| Recipe | LoRA rank | Learning rate | `{METRICS[arguments.recipe]}` before | After |\n{'|---' * 5}|")
    for rank, factor in settings:
        rate, before, after = measure_run(arguments, rank, full_rate * factor or None)
        print(f"| {arguments.recipe} | {rank} | {rate:.1e} | {before:.3f} | {after:.3f} |", flush=True)


if __name__ == "__main__":
    main()
