"""Ray nodes in Linux namespaces, connected by a bridge that has no route to any other network."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

RAY = Path(sys.executable).with_name("ray")
_SUBNET = "10.77.0"
_HEAD_ADDRESS = f"{_SUBNET}.1:6379"
# When the first process of a PID namespace exits, the kernel kills the others and frees the namespaces that they used.
_UNSHARE = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
_INIT_SCRIPT = """set -e
hostname "$1"
mount --bind "$2" /etc/hosts
mount --bind /dev/null /etc/resolv.conf
mount -t tmpfs tmpfs "$TMPDIR"
mount -t tmpfs tmpfs /dev/shm
touch "$TMPDIR/$1.marker"
echo ready
sleep infinity
"""


def run_isolated(command: list[str | Path]) -> int:
    """Run `command` in new network and PID namespaces, which also end if this process is killed. Return its status."""
    return subprocess.run(["setpriv", "--pdeathsig=KILL", *_UNSHARE, "--net", *command], check=False).returncode


def run_command(command_line: str) -> None:
    subprocess.run(command_line.split(), check=True)


@dataclass
class Node:
    """A host with a separate address, hostname, process table, temporary directory and /dev/shm."""

    name: str
    address: str
    init_process: psutil.Process

    def start_process(self, command: list[str | Path], log_path: Path) -> subprocess.Popen[bytes]:
        enter = ["nsenter", f"--target={self.init_process.pid}", "--net", "--mount", "--uts", "--pid"]
        with log_path.open("ab") as log:
            return subprocess.Popen([*enter, f"--wdns={Path.cwd()}", *command], stdout=log, stderr=log)

    def kill(self) -> None:
        """Send SIGKILL to all processes of the node, and remove its address from the network."""
        self.init_process.kill()
        run_command(f"ip link set dev {self.name} down")

    def disconnect(self) -> None:
        """Drop all packets from and to other nodes. The processes keep running, and keep the shared directory."""
        run_command(f"nft add element bridge partitions ports {{ {self.name} }}")

    def reconnect(self) -> None:
        run_command(f"nft delete element bridge partitions ports {{ {self.name} }}")


class Cluster:
    """The bridge and its nodes, of which the first is Ray's head. Create it only in a process of `run_isolated`."""

    def __init__(self, log_dir: Path) -> None:
        if os.getpid() != 1:
            raise RuntimeError("A Cluster changes network settings and mounts, so it must run under run_isolated.")
        self.nodes: list[Node] = []
        self._log_dir = log_dir
        run_command("mount -t tmpfs tmpfs /run")  # For the names of `ip netns`.
        os.environ["TMPDIR"] = "/run/tmp"
        Path("/run/tmp").mkdir()
        run_command("ip link add name bridge0 up type bridge")
        run_command("nft add table bridge partitions")
        run_command("nft add set bridge partitions ports { type ifname ; }")
        run_command("nft add chain bridge partitions forward { type filter hook forward priority 0 ; }")
        run_command("nft add rule bridge partitions forward iifname @ports drop")
        run_command("nft add rule bridge partitions forward oifname @ports drop")

    def add_node(self, labels: dict[str, str]) -> Node:
        """Create a node, and run `ray start` on it."""
        node = self._create_node()
        command = [RAY, "start", f"--node-ip-address={node.address}", "--disable-usage-stats", "--num-cpus=2"]
        command += ["--object-store-memory=200000000"]
        command += [f"--address={_HEAD_ADDRESS}"] if self.nodes else ["--head", "--include-dashboard=false"]
        if labels:
            command.append("--labels=" + ",".join(f"{key}={value}" for key, value in labels.items()))
        log_path = self._log_dir / f"{node.name}.log"
        if node.start_process(command, log_path).wait(timeout=300):
            raise RuntimeError(f"ray start failed on {node.name}:\n{log_path.read_text()}")
        self.nodes.append(node)
        return node

    def _create_node(self) -> Node:
        name = f"node{len(self.nodes) + 1}"
        address = f"{_SUBNET}.{len(self.nodes) + 1}"
        run_command(f"ip netns add {name}")
        run_command(f"ip link add name {name} up master bridge0 type veth peer name eth0 netns {name}")
        run_command(f"ip -netns {name} address add {address}/24 dev eth0")
        run_command(f"ip -netns {name} link set dev eth0 up")
        run_command(f"ip -netns {name} link set dev lo up")
        hosts_path = Path(f"/run/{name}.hosts")
        hosts_path.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")  # As on Debian and Ubuntu.
        command = ["ip", "netns", "exec", name, *_UNSHARE, "--uts", "sh", "-c", _INIT_SCRIPT, "init", name, hosts_path]
        log_path = self._log_dir / f"{name}.log"
        with log_path.open("wb") as log:
            process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log)
        if not process.stdout.readline():
            raise RuntimeError(f"The namespaces of {name} could not be created:\n{log_path.read_text()}")
        (init_process,) = process.children()
        return Node(name, address, init_process)
