"""Teach SmolLM2-135M-Instruct to answer additions briefly and correctly. It takes a few minutes on two CPU cores."""

import random
import re

import rlmods

rows = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(2, 31) for b in range(2, 31) if a <= b]
random.Random(0).shuffle(rows)
eval_rows, train_rows = rows[:100], rows[100:]


def score_answer(completions, answer, truncated):
    """Return 1 for each completion that is not truncated and whose last number is the answer."""
    return [
        not is_truncated and re.findall(r"\d+", completion)[-1:] == [str(expected)]
        for completion, expected, is_truncated in zip(completions, answer, truncated, strict=True)
    ]


trainer = rlmods.train(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    train_rows,
    reward_fn=score_answer,
    eval_dataset=eval_rows,
    steps=20,
    max_new_tokens=24,
    optimizer={"lr": 2e-5},
)

for title, metrics in {"Before": trainer.metrics[0], "After": trainer.metrics[-1]}.items():
    print(f"\n{title} training, {metrics['eval/pass@1']:.0%} of {len(eval_rows)} held-out answers are correct:")
    rollouts = rlmods.load_batch(trainer.run.folder / "rollouts" / f"eval-{metrics['step']:06d}.jsonl")
    for episode in rollouts[:5]:
        verdict = "correct" if episode["reward"] else "incorrect"
        print(f"  {verdict:<11}{episode['history'][-2]['content']:<18}{episode['history'].completion!r}")
print(f"\nThe model, metrics and rollouts are in {trainer.run.folder}")
