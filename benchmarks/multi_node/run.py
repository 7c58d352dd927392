"""Trains a tiny model on Ray nodes in network namespaces, while nodes are killed and disconnected. Needs root."""

import argparse
import os
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from experiment import COMPONENTS, Experiment, read_checkpoint_step, read_log
from namespaces import Node, run_isolated

KILL_STEP = 6
DISCONNECT_STEP = 12  # The trainer saves a checkpoint immediately after the callbacks of this step.
SHORT_TIMEOUT_SECONDS = 40
EXIT_MARGIN_SECONDS = 150  # Ray detects a failure in about 60 s, and the controller then saves and exits.
SEPARATE_LAYOUT = [(component,) for component in COMPONENTS]
MIXED_LAYOUT = [(), COMPONENTS, COMPONENTS]
OUTAGE_ERRORS = {
    "environment": "No environment worker has started",
    "sampler": "Every replica of the sampler has died",
    "learner": "No node has joined",
}


def run_with_replacements(layout: list[tuple[str, ...]], options: str, sampler: str) -> None:
    """With default timeouts, the run must continue after the second node is killed and the third is disconnected."""
    experiment = Experiment(layout, f"sampler={sampler} replicas=2 workers=2 env_workers=2 {options}")
    _, second_node, third_node = experiment.cluster.nodes
    experiment.start_controller()
    experiment.check_placement()
    experiment.inject_fault(Node.kill, second_node, KILL_STEP)
    experiment.inject_fault(Node.disconnect, third_node, DISCONNECT_STEP)
    third_node.reconnect()  # Its stale processes must not affect the run.
    experiment.check_outputs()


def run_with_outages(sampler: str) -> None:
    """If a component's only node is not replaced, the run must exit with an error after `timeout`, and then resume."""
    os.environ["SHORT_TIMEOUT_SECONDS"] = str(SHORT_TIMEOUT_SECONDS)
    experiment = Experiment([(), *SEPARATE_LAYOUT], f"sampler={sampler} workers=1 env_workers=1 max_staleness=1")
    for component, node in zip(COMPONENTS, experiment.cluster.nodes[1:], strict=True):
        log_length = len(read_log())
        experiment.start_controller("shorten_timeouts")
        experiment.wait_for_step(read_checkpoint_step() + 2)
        checkpoint_step = read_checkpoint_step()
        node.kill()
        fault_time = time.monotonic()
        assert experiment.controller.wait(SHORT_TIMEOUT_SECONDS + EXIT_MARGIN_SECONDS) != 0
        assert OUTAGE_ERRORS[component] in read_log()[log_length:]
        assert read_checkpoint_step() >= checkpoint_step
        print(
            f"  no {component} node, timeout={SHORT_TIMEOUT_SECONDS}: exited in {time.monotonic() - fault_time:.0f} s, "
            f"with a checkpoint of step {read_checkpoint_step()}"
        )
        experiment.add_node((component,))
    experiment.start_controller()
    experiment.check_outputs()


SCENARIOS = {
    "separate": partial(run_with_replacements, SEPARATE_LAYOUT, "max_staleness=1"),
    "mixed": partial(run_with_replacements, MIXED_LAYOUT, "max_staleness=1"),
    "colocated": partial(run_with_replacements, MIXED_LAYOUT, "share_devices=true"),
    "outages": run_with_outages,
}


def run_scenario(name: str, sampler: str, directory: Path) -> None:
    print(f"{name}, sampler={sampler}, logs in {directory}")
    os.chdir(directory)
    start_time = time.monotonic()
    SCENARIOS[name](sampler)
    print(f"  passed in {time.monotonic() - start_time:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--sampler", choices=["vllm", "local"], default="vllm")
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)  # Set for the process in the namespaces.
    arguments = parser.parse_args()
    if arguments.directory:
        run_scenario(arguments.scenarios[0], arguments.sampler, arguments.directory)
        return
    if os.geteuid():
        parser.error("Creating network namespaces requires root.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    os.environ |= {"RAY_worker_niceness": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # vLLM would compile its token sampling again on each new node.
    for name in arguments.scenarios:
        directory = tempfile.mkdtemp(prefix=f"rlmods-{name}-")
        options = ["--scenarios", name, "--sampler", arguments.sampler, "--directory", directory]
        if run_isolated([sys.executable, Path(__file__).resolve(), *options]):
            sys.exit(f"The scenario {name} failed. See {directory}/train.log.")


if __name__ == "__main__":
    main()
