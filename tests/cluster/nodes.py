"""More real nodes for a private Ray: each on loopback, and with a disk of its own."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import ray

RAY = str(Path(sys.executable).with_name("ray"))
HIDE = 'mount -t tmpfs none "$0" && exec "$@"'
# Not `ray start --address`, which refuses the setting that keeps Ray on loopback.
NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

address, cpus, gpus = sys.argv[1:]
settings = RayParams(
    gcs_address=address, node_ip_address="127.0.0.1", num_cpus=int(cpus), num_gpus=int(gpus),
    object_store_memory=2**28, dashboard_agent_listen_port=0,
)
node = Node(settings, head=False)
signal.pause()
"""


def hiding(folder):
    """Words after which a command sees an empty folder in place of `folder`."""
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", HIDE, str(folder)]


@contextmanager
def extra_node(address, hidden, cpus=1, gpus=0):
    """Yields its id. It sees an empty folder in place of `hidden`, and is killed at the end.

    Call it inside `private_ray`, whose settings and token it inherits.
    """
    before = {each["NodeID"] for each in ray.nodes()}
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        command = [*hiding(hidden), sys.executable, "-c", NODE, address, str(cpus), str(gpus)]
        variables = os.environ | {"HOME": home, "TMPDIR": home}
        node = psutil.Popen(command, cwd=home, env=variables, stdout=subprocess.DEVNULL)
        try:
            while not (new := {each["NodeID"] for each in ray.nodes()} - before):
                assert node.poll() is None, "the node did not start"
                time.sleep(0.1)
            yield new.pop()
        finally:
            for process in [node, *node.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            node.wait()


def addresses_off_loopback(processes):
    """Of those that the processes listen on or talk to. There must be some on it."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            ends = [end for each in process.net_connections() for end in (each.laddr, each.raddr)]
            found |= {ip_address(end.ip) for end in ends if end}
    assert found
    return {each for each in found if not (getattr(each, "ipv4_mapped", None) or each).is_loopback}


def actor_process(title):
    """Among this process's own descendants."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if f"ray::{title}" in " ".join(process.cmdline()):
                return process
    return None
