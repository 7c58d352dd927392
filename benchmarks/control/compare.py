"""Frames per second of PPO on Gymnasium at gym_ppo's default settings, against Stable-Baselines3 and TorchRL."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from rlmods.recipes.gym import GymConfig

SETTINGS = GymConfig()
FRAMES = SETTINGS.horizon * SETTINGS.env.count
WARMUP_STEPS, STEPS = 2, 12


def train_with_rlmods(name: str, record_step) -> None:
    import rlmods

    with tempfile.TemporaryDirectory() as directory:
        # The run keeps its default length, which decides whether it compiles, and is stopped early.
        callbacks = [lambda trainer, _: record_step() and trainer.stop()]
        rlmods.train(recipe="gym_ppo", env={"name": name}, callbacks=callbacks, eval_episodes=0, output_dir=directory)


def train_with_sb3(name: str, record_step) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env(name, SETTINGS.env.count))
    sizes = {"n_steps": SETTINGS.horizon, "batch_size": SETTINGS.minibatch_size, "n_epochs": SETTINGS.passes}
    network = {"net_arch": SETTINGS.network.hidden, "optimizer_kwargs": {"fused": True, "eps": 1e-5}}
    model = PPO("MlpPolicy", env, SETTINGS.optimizer.lr, policy_kwargs=network, device="cpu", **sizes)
    while not (model.learn(FRAMES, reset_num_timesteps=False) and record_step()):
        pass


def train_with_torchrl(name: str, record_step, use_compile: bool = False) -> None:
    import gymnasium
    import torch
    from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import DoubleToFloat, GymWrapper, TransformedEnv, VecNormV2
    from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    resets = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    env = TransformedEnv(GymWrapper(gymnasium.make_vec(name, SETTINGS.env.count, "sync", resets)), DoubleToFloat())
    env.append_transform(VecNormV2(["observation", "reward"], reduce_batch_dims=True))
    observation_size, action_size = env.observation_spec["observation"].shape[-1], env.action_spec.shape[-1]
    network = torch.nn.Sequential(
        MLP(observation_size, action_size, num_cells=SETTINGS.network.hidden),
        AddStateIndependentNormalScale(action_size),
    )
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(observation_size, 1, num_cells=SETTINGS.network.hidden), in_keys=["observation"])
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, loss_critic_type="l2", functional=False)
    optimizer = torch.optim.Adam(loss.parameters(), SETTINGS.optimizer.lr, fused=True)
    objective = torch.compile(loss) if use_compile else loss
    for batch in Collector(env, actor, frames_per_batch=FRAMES):
        with torch.no_grad():
            frames = advantage(batch).reshape(-1).exclude("next", "collector", "loc", "scale")
        for _ in range(SETTINGS.passes):
            for minibatch in frames[torch.randperm(FRAMES)].split(SETTINGS.minibatch_size):
                terms = objective(minibatch)
                (terms["loss_objective"] + terms["loss_critic"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        if record_step():
            return


LIBRARIES = {
    "rlmods": train_with_rlmods,
    "Stable-Baselines3": train_with_sb3,
    "TorchRL": train_with_torchrl,
    "TorchRL, compiled": lambda name, record_step: train_with_torchrl(name, record_step, use_compile=True),
}


def run_library(library: str, name: str, result: str) -> None:
    import torch

    torch.set_num_threads(1)  # The fastest for every library.
    timestamps = []
    LIBRARIES[library](name, lambda: timestamps.append(time.time()) or len(timestamps) == WARMUP_STEPS + STEPS)
    Path(result).write_text(json.dumps(timestamps), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "environments", nargs="*", default=["Pendulum-v1", "HalfCheetah-v5"], help="with continuous actions"
    )
    parser.add_argument("--library", nargs=3, help=argparse.SUPPRESS)
    if (options := parser.parse_args()).library:
        return run_library(*options.library)
    print(
        "| Environment | Library | Frames per second | rlmods is faster by | Start-up and 2 steps, s |\n"
        + "|---" * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as temporary_dir:
        for name in options.environments:
            rates, result = {}, Path(temporary_dir, "result.json")
            for library in LIBRARIES:
                started, command = (
                    time.time(),
                    [sys.executable, Path(__file__).resolve(), "--library", library, name, result],
                )
                subprocess.run(command, stdout=sys.stderr, cwd=temporary_dir, check=True)
                timestamps = json.loads(result.read_text(encoding="utf-8"))[WARMUP_STEPS - 1 :]
                rates[library] = FRAMES / median(end - start for start, end in pairwise(timestamps))
                cells = (
                    name,
                    library,
                    f"{rates[library]:,.0f}",
                    f"{rates['rlmods'] / rates[library]:.1f}x",
                    f"{timestamps[0] - started:.0f}",
                )
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
