"""DPO with a custom loop: prefer the correct sum to one that is too large by 10."""

from functools import partial

import torch

from rlmods import Learner, TransformersWrapper
from rlmods.collectors import DatasetCollector
from rlmods.objectives import DPOLoss


def make_pairs(first_operands):
    return [
        {"prompt": f"What is {a} + {b}?", "chosen": f"{a} + {b} = {a + b}", "rejected": f"{a} + {b} = {a + b + 10}"}
        for a in first_operands
        for b in range(2, 18)
    ]


policy = TransformersWrapper.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
learner = Learner(policy, DPOLoss(beta=0.1), partial(torch.optim.AdamW, lr=1e-5, fused=True), cache_reference=True)

for batch in DatasetCollector(make_pairs(range(2, 6)), policy, batch_size=16, epochs=2):
    print(f"loss {learner.step(learner.score(batch))['loss']:.3f}")

print(f"held-out accuracy {learner.measure(DatasetCollector(make_pairs([7, 8]), policy))['accuracy']:.0%}")
