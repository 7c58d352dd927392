"""KTO from thumbs up and down: each prompt has one completion, labelled by whether its sum is correct."""

import rlmods


def make_rows(first_operands):
    rows = []
    for a in first_operands:
        for b in range(2, 18):
            is_correct = (a + b) % 4 < 2
            completion = f"{a} + {b} = {a + b if is_correct else a + b + 10}"
            rows.append({"prompt": f"What is {a} + {b}?", "completion": completion, "label": is_correct})
    return rows


trainer = rlmods.train(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    make_rows(range(2, 8)),
    recipe="kto",
    eval_dataset=make_rows([8, 9]),
    steps=12,
    optimizer={"lr": 1e-5},
)
before, after = (trainer.metrics[index]["eval/accuracy"] for index in (0, -1))
print(f"Held-out accuracy: {before:.0%} before, {after:.0%} after")
