"""SimPO, which needs no reference model: prefer a bare number to a sentence. `recipe="orpo"` takes the same data."""

import rlmods


def make_pairs(first_operands):
    return [
        {"prompt": f"What is {a} + {b}?", "chosen": f"{a + b}", "rejected": f"The sum of {a} and {b} is {a + b}."}
        for a in first_operands
        for b in range(2, 18)
    ]


trainer = rlmods.train(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    make_pairs(range(2, 6)),
    recipe="simpo",
    eval_dataset=make_pairs([7]),
    steps=10,
    batch_size=8,
    optimizer={"lr": 1e-5},
)
before, after = (trainer.metrics[index]["eval/accuracy"] for index in (0, -1))
print(f"Held-out accuracy: {before:.0%} before, {after:.0%} after")
