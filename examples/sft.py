"""SFT with a custom loop: teach a model to answer additions in a fixed format."""

from functools import partial

import torch

from rlmods import Learner, TransformersWrapper
from rlmods.collectors import DatasetCollector
from rlmods.objectives import SFTLoss

rows = [{"prompt": f"What is {a} + {b}?", "completion": f"That makes {a + b}."} for a in range(20) for b in range(20)]

policy = TransformersWrapper.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
learner = Learner(policy, SFTLoss(), partial(torch.optim.AdamW, lr=5e-5, fused=True))

for batch in DatasetCollector(rows, policy, batch_size=16, steps=10):
    print(f"loss {learner.step(batch)['loss']:.3f}")

print(policy.generate("What is 21 + 8?", max_new_tokens=16, temperature=0)["history"][0].completion)
