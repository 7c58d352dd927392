"""A training run on a cluster of namespaces, the injection of faults, and the checks of its outputs."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from namespaces import Cluster, Node

COMPONENTS = ("environment", "sampler", "learner")
PLUGINS = Path(__file__).with_name("plugins.py")
STEP_COUNT = 24
PROMPTS_PER_STEP = 4
GROUP_SIZE = 8
SAVE_EVERY = 4
RECOVERY_TIMEOUT_SECONDS = 900  # Half of the default `timeout`, on which no recovery may depend.
SAVE_MODEL_SCRIPT = """
from rlmods.testing import tiny_model, tiny_tokenizer
tiny_model(hidden_size=128, initializer_range=0.05).save_pretrained("tiny")
tiny_tokenizer().save_pretrained("tiny")
"""


def read_jsonl(path: Path) -> list[dict]:
    """Return the complete lines of a file that another process may be appending to."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def read_events(kind: str, start_time: float = 0) -> list[dict]:
    return [event for event in read_jsonl(Path("events.jsonl")) if event["kind"] == kind and event["time"] > start_time]


def read_log() -> str:
    return Path("train.log").read_text(errors="replace")


def read_checkpoint_step() -> int:
    return max((int(path.name.removeprefix("step-")) for path in Path().glob("run/checkpoints/step-*")), default=0)


class Experiment:
    """A run of `rlmods train` in the current directory.

    Args:
        layout: The components that each node accepts. The controller is on the first node.
        options: Command-line options, in addition to those of the task.
    """

    def __init__(self, layout: Sequence[tuple[str, ...]], options: str) -> None:
        self.options = options.split()
        self.cluster = Cluster(Path.cwd())
        self.components_by_node: dict[str, tuple[str, ...]] = {}
        self.head, *_ = [self.add_node(components) for components in layout]
        assert self.head.start_process([sys.executable, "-c", SAVE_MODEL_SCRIPT], Path("train.log")).wait() == 0
        prompts = [json.dumps({"prompt": str(index)}) for index in range(STEP_COUNT * PROMPTS_PER_STEP)]
        Path("train.jsonl").write_text("\n".join(prompts))

    def start_controller(self, *callback_names: str) -> None:
        options = ["model=tiny", "data=train.jsonl", "output_dir=run", "resume=true", "epochs=1", "optimizer.lr=3e-3"]
        options += [f"save_every={SAVE_EVERY}", f"prompts_per_step={PROMPTS_PER_STEP}", f"group_size={GROUP_SIZE}"]
        options += ["max_new_tokens=6", "cache_gb=0.05", f"reward={PLUGINS}:count_lowercase", *self.options]
        options.append("callbacks=" + json.dumps([f"{PLUGINS}:{name}" for name in [*callback_names, "record_step"]]))
        command = ["env", "RAY_ADDRESS=auto", sys.executable, "-m", "rlmods", "train", "grpo", *options]
        self.controller = self.head.start_process(command, Path("train.log"))

    def add_node(self, components: tuple[str, ...]) -> Node:
        node = self.cluster.add_node({f"rlmods/{name}": "false" for name in COMPONENTS if name not in components})
        self.components_by_node[node.name] = components
        return node

    def wait_until(self, condition: Callable[[], object], description: str) -> None:
        deadline = time.monotonic() + RECOVERY_TIMEOUT_SECONDS
        while not condition():
            assert self.controller.poll() is None, f"The run exited before {description}."
            assert time.monotonic() < deadline, f"{RECOVERY_TIMEOUT_SECONDS} s passed before {description}."
            time.sleep(0.02)

    def wait_for_step(self, step: int, start_time: float = 0) -> None:
        self.wait_until(lambda: any(event["step"] >= step for event in read_events("step", start_time)), f"step {step}")

    def check_placement(self) -> None:
        """Check that each component runs on all nodes that accept it, and sees only their temporary directories."""
        self.wait_for_step(SAVE_EVERY)
        step_event = read_events("step")[0]
        hosts = step_event | {"environment": [event["host"] for event in read_events("reward")]}
        for component in COMPONENTS:
            nodes = [node for node in self.cluster.nodes if component in self.components_by_node[node.name]]
            expected = {
                (node.name, node.address, Path(f"/proc/{node.init_process.pid}/ns/net").stat().st_ino) for node in nodes
            }
            actual = {(host["name"], host["address"], host["network"]) for host in hosts[component]}
            assert actual == expected, f"The {component} runs on {actual}, expected {expected}."
            assert all(host["markers"] == [host["name"]] for host in hosts[component])
            print(f"  {component}: " + ", ".join(f"{node.name} ({node.address})" for node in nodes))

    def inject_fault(self, fault: Callable[[Node], None], node: Node, step: int) -> None:
        """Apply `fault` after `step`, replace the node once Ray has detected it, and wait for two more steps."""
        self.wait_for_step(step)
        checkpoint_step = read_checkpoint_step()
        fault(node)
        fault_time = time.time()
        last_step = read_events("step")[-1]["step"]
        self.wait_until(lambda: f"address: {node.address} " in read_log(), f"Ray's report that {node.name} is dead")
        detection_seconds = time.time() - fault_time
        self.add_node(self.components_by_node[node.name])
        self.wait_for_step(last_step + 2, fault_time)  # The step in progress may finish without the node.
        events = read_events("step", fault_time)
        assert min(event["step"] for event in events) > checkpoint_step > 0, f"Checkpoint {checkpoint_step} was lost."
        assert node.name not in {host["name"] for host in events[-1]["sampler"] + events[-1]["learner"]}
        repeated_count = sum(event["step"] <= last_step for event in events)
        print(
            f"  {fault.__name__} {node.name} after step {last_step}: detected in {detection_seconds:.0f} s, "
            f"at step {last_step + 2} in {events[-1]['time'] - fault_time:.0f} s, {repeated_count} steps repeated"
        )

    def check_outputs(self) -> None:
        assert self.controller.wait(RECOVERY_TIMEOUT_SECONDS) == 0, "The run failed."
        records = read_jsonl(Path("run/metrics.jsonl"))
        assert [record["step"] for record in records] == list(range(1, STEP_COUNT + 1))
        rows = [row for path in Path().glob("run/rollouts/step-*") for row in read_jsonl(path) if "prompt_id" in row]
        prompt_count = STEP_COUNT * PROMPTS_PER_STEP
        assert Counter(row["prompt_id"] for row in rows) == dict.fromkeys(range(prompt_count), GROUP_SIZE)
        assert read_checkpoint_step() == STEP_COUNT
        assert list(Path().glob("run/model/*.safetensors"))
        rewards = [record["reward/mean"] for record in records]
        print(f"  each of {prompt_count} prompts was trained on once, in {STEP_COUNT} steps")
        print(f"  reward/mean: {fmean(rewards[:3]):.2f} in the first 3 steps, {fmean(rewards[-3:]):.2f} in the last 3")
        assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.25
