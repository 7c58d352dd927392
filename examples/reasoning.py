"""Teach SmolLM2-135M-Instruct to reason in <think> tags: a short SFT warm-up, then GRPO with a token budget."""

import random
from itertools import product

import rlmods

terms = list(product(range(2, 11), repeat=3))
random.Random(0).shuffle(terms)
rows = [{"prompt": f"What is {a} + {b} + {c}?", "answer": a + b + c} for a, b, c in terms]
held_out_rows, training_rows = rows[:200], rows[240:]

demonstrations = [
    {
        "prompt": f"What is {a} + {b} + {c}?",
        "completion": f"<think>{a} + {b} = {a + b}. {a + b} + {c} = {a + b + c}.</think>It is {a + b + c}.",
    }
    for a, b, c in terms[200:240]
]
warm_up = rlmods.train(
    "HuggingFaceTB/SmolLM2-135M-Instruct", demonstrations, recipe="sft", batch_size=8, optimizer={"lr": 5e-5}
)

trainer = rlmods.train(
    warm_up.run.folder / "model",
    training_rows,
    reward=["math", "format"],
    reward_weights=[1.0, 0.2],
    eval_data=held_out_rows,
    steps=16,
    group_size=4,
    max_reasoning_tokens=32,
    max_new_tokens=48,
    optimizer={"lr": 1e-5},
)

for title, metrics in {"After the warm-up": trainer.metrics[0], "After GRPO": trainer.metrics[-1]}.items():
    print(f"{title}: {metrics['eval/pass@1']:.0%} correct, {metrics['eval/rewards/format']:.0%} well formed")
print(trainer.generate(held_out_rows[0]["prompt"], temperature=0))
