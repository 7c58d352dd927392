"""GRPO with a custom loop, which is a minimal version of the one that `rlmods.train` runs."""

import re
from functools import partial

import torch

from rlmods import Learner, TransformersWrapper
from rlmods.collectors import Collector, ReplayBuffer
from rlmods.envs import ChatEnv, Reward
from rlmods.objectives import GroupAdvantage, GRPOLoss

rows = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a in range(2, 31) for b in range(2, 31)]


def score_answer(completions, answer, truncated):
    """Return 1 for each completion that is not truncated and whose last number is the answer."""
    return [
        not is_truncated and re.findall(r"\d+", completion)[-1:] == [str(expected)]
        for completion, expected, is_truncated in zip(completions, answer, truncated, strict=True)
    ]


policy = TransformersWrapper.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
env = ChatEnv(rows, transforms=[Reward(score_answer)])
collector = Collector(env, policy, prompts_per_step=8, group_size=8, max_new_tokens=24, steps=10)
advantage = GroupAdvantage()
buffer = ReplayBuffer(batch_size=32)
learner = Learner(policy, GRPOLoss(), partial(torch.optim.AdamW, lr=1e-5, fused=True))

for batch in collector:
    buffer.extend(advantage(learner.score(batch)))
    for minibatch in buffer.drain():
        metrics = learner.step(minibatch)
    collector.update_weights(learner)
    print(f"step {collector.step}  reward {batch['reward'].mean():.2f}  grad_norm {metrics['grad_norm']:.2f}")

print(policy.generate("What is 17 + 8?", max_new_tokens=24, temperature=0)["history"][0].completion)
