"""The `gym_ppo` recipe and its components."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal

import rlmods
from rlmods import ActorCritic, InputError, Learner
from rlmods.cli import main
from rlmods.collectors import GymCollector
from rlmods.core.running_moments import RunningMoments
from rlmods.envs import GymEnv
from rlmods.learners.compiled_learner import CompiledLearner
from rlmods.objectives import GAE, FrameGAE, PPOLoss
from rlmods.recipes.options import read_yaml

SMALL_RUN = {"recipe": "gym_ppo", "horizon": 32, "passes": 2, "eval_episodes": 2, "progress": False}


class CountingEnv(gymnasium.Env):
    """Observes (episode index, time step). Even episodes terminate after 3 steps, odd ones are truncated after 5."""

    observation_space = spaces.Box(0, np.inf, (2,))

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Discrete(2)
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.time = 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        terminated = self.episode % 2 == 0 and self.time == 3
        return np.float32([self.episode, self.time]), float(self.time), terminated, self.time == 5, {}


def build_policy(env, **options):
    torch.manual_seed(0)
    return ActorCritic(env.observation_size, env.action_size, env.choices, env.bounds, **options)


def test_returns_bootstrap_at_time_limits_and_batch_ends_but_not_at_terminations():
    env = GymEnv(CountingEnv, 2)
    policy = build_policy(env)
    gamma = 0.9
    lam = 0.8
    collector = GymCollector(env, policy, horizon=7, steps=4)
    collected_frames = []
    for batch in collector:
        batch = GAE(gamma=gamma, lam=lam, whiten=False)(policy(batch))
        torch.testing.assert_close(*(batch[key][batch["action_mask"]] for key in ("log_probs", "sample_log_probs")))
        for row in batch:
            episode, start = row["observations"][0].int().tolist()
            times = range(start, start + int(row["action_mask"].sum()))
            expected = 0
            collected_frames += [(episode, time) for time in times]
            for time in reversed(times):
                value, next_value = policy.critic(torch.tensor([[episode, time], [episode, time + 1.0]]).clamp(max=10))[
                    :, 0
                ]
                bootstraps = episode % 2 == 1 or time + 1 < 3
                expected = time + 1 + gamma * next_value * bootstraps - value + gamma * lam * expected
                torch.testing.assert_close(row["advantage"][time - start], expected)
    expected_frames = [(episode, time) for episode in range(6) for time in range(5 if episode % 2 else 3)][:23]
    assert sorted(collected_frames) == sorted(expected_frames * 2) and collector.metrics["frames"] == 46
    assert collector.metrics["reward/mean"] == pytest.approx((3 * 6 + 2 * 15) / 5)


@pytest.mark.parametrize("choices", [None, [2, 4, 3]])
def test_log_probs_entropy_and_samples_are_those_of_torchs_distributions(choices):
    policy = ActorCritic(4, 3, choices, entropy=True)
    observations = torch.ones(20_000, 4)
    for weight in policy.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    actions = policy.act(observations, policy.sample_noise([20_000], torch.Generator().manual_seed(0))).detach()
    batch = policy(
        rlmods.make_batch([[1]], [[1]])
        .empty()
        .expand(20_000)
        .update({"observations": observations, "actions": actions})
    )
    output = policy.actor(observations)
    if choices:
        distributions = [
            Categorical(logits=output.view(-1, 3, 4)[:, index, :count]) for index, count in enumerate(choices)
        ]
    else:
        distributions = [Normal(output[:, index], policy.distribution.log_std[index].exp()) for index in range(3)]
    log_probs = [distribution.log_prob(action) for distribution, action in zip(distributions, actions.T, strict=True)]
    torch.testing.assert_close(batch["log_probs"], sum(log_probs))
    torch.testing.assert_close(batch["entropy"], sum(distribution.entropy() for distribution in distributions))
    assert -batch["log_probs"].mean().item() == pytest.approx(batch["entropy"].mean().item(), abs=0.04)


def test_running_moments_are_those_of_all_values():
    moments = RunningMoments(3)
    values = torch.randn(100, 3) * 5 + torch.arange(100)[:, None]
    for chunk in values.split(30):
        moments.observe(chunk)
    torch.testing.assert_close((moments.deviation, moments.mean), torch.std_mean(values, 0, correction=0))


@pytest.mark.parametrize("has_compiler", [True, False])
def test_the_compiled_update_equals_the_eager_update(has_compiler, monkeypatch):
    env = GymEnv("CartPole-v1", 2)
    results = []
    inductor_config = {} if has_compiler else {"cpp.cxx": ("/no/compiler",), "force_disable_caches": True}
    torch.compiler.reset()
    for learner_class in Learner, partial(CompiledLearner, rows=32):
        policy = build_policy(env, entropy=True, hidden=[8 + has_compiler])
        loss = PPOLoss(entropy_coef=0.1, value_clip=None)
        learner = learner_class(policy, loss, partial(torch.optim.SGD, lr=0.3), max_grad_norm=0.2)
        batch = FrameGAE()(learner.score(next(iter(GymCollector(env, policy, horizon=40, steps=1)))))
        with torch._inductor.config.patch(inductor_config):
            results.append(([learner.step(chunk) for chunk in batch.split(32) * 2], policy.state_dict()))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert learner._can_compile == has_compiler and len(batch) % 32


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 5], [3, 2]]),
        spaces.MultiBinary(3),
        spaces.Box(np.float32([0, -np.inf]), np.float32([0.1, np.inf])),
    ],
    ids=str,
)
def test_any_action_space_trains(space):
    trainer = rlmods.train(env={"name": CountingEnv(space), "count": 2}, total_frames=128, **SMALL_RUN)
    assert trainer.metrics[-1]["grad_norm"] > 0 and trainer.metrics[-1]["eval/episode_length"] in (3, 5)


@pytest.mark.parametrize(
    "name", ["FrozenLake-v1", "Blackjack-v1", "HalfCheetah-v5", "shimmy:dm_control/cartpole-balance-v0"]
)
def test_other_environments_train(name, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    trainer = rlmods.train(env={"name": name, "count": 2}, total_frames=64, **SMALL_RUN)
    assert trainer.metrics[-1]["grad_norm"] > 0


def test_cartpole_learns_resumes_and_saves_its_policy():
    arguments = ["gym_ppo", "env.name=CartPole-v1", "output_dir=run", "logger=csv", "optimizer.schedule=constant"]
    main(["train", *arguments, "total_frames=8192"])
    with pytest.raises(SystemExit, match=r"Cannot resume: .* network\.hidden"):
        main(["train", *arguments, "resume=true", "network.hidden=[8]"])
    trainer = rlmods.train(**read_yaml("run/config.yaml") | {"resume": True, "total_frames": 16384})
    assert [record["step"] for record in trainer.metrics] == list(range(9))
    assert trainer.metrics[-1]["eval/reward/mean"] > 150 and trainer.metrics[-1]["reward/mean"] > 100
    saved = ActorCritic.from_pretrained("run/model")
    observations = torch.randn(100, 4)
    assert (saved.act(observations) == trainer.policy.act(observations)).all() and saved.moments.count > 15_000


def test_a_saved_policy_scales_actions_to_the_action_space():
    policy = build_policy(GymEnv(CountingEnv(spaces.Box(np.float32([2, -np.inf]), np.float32([6, np.inf])))))
    policy.save_pretrained("saved")
    actions = ActorCritic.from_pretrained("saved").act(torch.zeros(3, 2), torch.tensor([[0.0], [0.5], [-9]]))
    assert actions.tolist() == [[4, 0], [5, 0.5], [2, -9]]
    with pytest.raises(InputError, match=r"Build it with env\.bounds"):
        GymCollector(GymEnv("Pendulum-v1"), ActorCritic(3, 1), steps=1)


def test_the_same_seed_reproduces_a_run():
    first, repeated, other = (
        rlmods.train(seed=seed, total_frames=512, **SMALL_RUN).metrics[-1]["loss"] for seed in (1, 1, 2)
    )
    assert first == repeated != other


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("env.name=Pendulm-v1", "Did you mean: `Pendulum`"),
        ("env.name=missing:Thing-v0", "No module named 'missing'"),
        ("env.options.gravty=1", "gravty"),
        ("env=CartPole-v1", r"Use env\.name"),
        ("group_size=4", "group_size is not an option of gym_ppo"),
        ("network.hidden=[0]", "at least 1"),
        ("algorithm.gamma=2", "between 0 and 1"),
    ],
)
def test_invalid_options_exit_with_an_explanation(argument, cause):
    with pytest.raises(SystemExit, match=f"^rlmods: .*{cause}"):
        main(["train", "gym_ppo", argument])
    assert not Path("runs").exists()


def test_vector_environments_must_reset_on_the_next_step():
    env = GymEnv(gymnasium.make_vec("Pendulum-v1", 3))
    assert len(next(iter(GymCollector(env, build_policy(env), steps=1)))) == 3
    with pytest.raises(InputError, match="reset on the next step"):
        GymEnv(
            gymnasium.make_vec(
                "Pendulum-v1", vector_kwargs={"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
            )
        )
