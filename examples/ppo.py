"""PPO with a custom loop: train a small model to write reviews that a sentiment classifier rates as positive."""

from functools import partial

from rlmods import Learner, TransformersWrapper, ValueHead
from rlmods.collectors import Collector, ReplayBuffer
from rlmods.envs import ChatEnv, ModelReward
from rlmods.learners.optimizers import adamw
from rlmods.objectives import GAE, PPOLoss

prompts = [f"The {subject} was" for subject in ("movie", "book", "hotel", "meal", "concert", "game", "story", "trip")]
sentiment = ModelReward("distilbert/distilbert-base-uncased-finetuned-sst-2-english", template="{prompt}{completion}")

policy = TransformersWrapper.from_pretrained("distilbert/distilgpt2")
policy.add_head("values", ValueHead(policy.hidden_size))
collector = Collector(ChatEnv(prompts, [sentiment]), policy, group_size=4, max_new_tokens=12, steps=10)
advantage = GAE(kl_coef=0.02)
buffer = ReplayBuffer(batch_size=16)
optimizer = partial(adamw, policy=policy, lr=3e-5, head_lr=1e-4)
learner = Learner(policy, PPOLoss(), optimizer, score_keys=advantage.in_keys)

for batch in collector:
    buffer.extend(advantage(learner.score(batch)))
    for minibatch in buffer.drain():
        metrics = learner.step(minibatch)
    collector.update_weights(learner)
    print(f"step {collector.step}  sentiment {batch['reward'].mean():.2f}  kl {metrics['kl']:.3f}")

print("The play was" + policy.generate("The play was", max_new_tokens=12)["history"][0].completion)
