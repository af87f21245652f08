"""Connects to Ray: either a private instance on loopback, or a cluster that the user names."""

import logging
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants
from ray.exceptions import AuthenticationError, RayError

from cluster.orphans import kill, marked, watchdog
from rollouts.base.errors import InputError
from rollouts.base.scratch import scratch_folder

OBJECT_STORE_BYTES = 512 * 2**20
"""Only batches and KV in transit use the object store. Ray's default is a third of all memory."""
JOIN_TIMEOUT_S = 10.0

_TOKEN = secrets.token_hex(32)  # one for the process, because Ray reads it only once
_PRIVATE_SETTINGS = {
    # Ray would start an idle worker, and some threads in each process, for every core of the host.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_server_call_thread": "1",
    "RAY_gcs_server_rpc_server_thread_num": "1",
    "RAY_gcs_server_rpc_client_thread_num": "1",
    # A private head is never restarted. If it dies, the driver would wait a minute for it.
    "RAY_gcs_rpc_server_reconnect_timeout_s": "5",
}
_IN_A_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def connect(address: str | None, metrics_port: int | None = None) -> AbstractContextManager[object]:
    """Under `ray job submit`, the job's own cluster is the default."""
    if _IN_A_JOB in os.environ:
        address = address or os.environ.get("RAY_ADDRESS", "auto")
    if address and metrics_port:
        raise InputError(
            "metrics.prometheus_port: is for a private Ray. A cluster has its own, which `ray "
            "start --metrics-export-port` sets. Remove the key."
        )
    if address:
        return _joined_ray(address)
    try:
        socket.create_server(("127.0.0.1", metrics_port or 0)).close()
    except OSError as error:
        raise InputError(f"metrics.prometheus_port: {error.strerror}. Name another.") from error
    return private_ray(metrics_port)


@contextmanager
def private_ray(metrics_port: int | None = None, **options: Any) -> Iterator[str]:
    """Starts a Ray that listens on loopback alone, and yields its address.

    None of its processes or files outlives the block. `options` go to `ray.init`.
    Only this process knows the token, so the `metrics_port` endpoint does not require it.
    """
    ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before this package
    settings = _PRIVATE_SETTINGS | {"RAY_AUTH_SKIP_METRICS": "1" if metrics_port else "0"}
    secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
    # Under /tmp whatever TMPDIR says: Ray puts sockets there, and their paths must be short.
    with scratch_folder("/tmp") as home, _environment(secret), watchdog() as mark:
        # Without this file in its home, Ray asks cloud metadata addresses which cloud it is on.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        real_home = str(Path.home())
        try:
            with _environment({"HOME": str(home)} | mark | settings), _signals_blocked():
                _init(
                    address="local",
                    object_store_memory=OBJECT_STORE_BYTES,
                    runtime_env={"env_vars": {"HOME": real_home}},
                    _temp_dir=str(home),
                    _metrics_export_port=metrics_port,
                    **{"include_dashboard": False} | options,
                )
            yield ray.get_runtime_context().gcs_address
        finally:
            _shut_down(mark)


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Processes started in the block have SIGHUP and SIGTERM blocked, so Ray is up as we stop.

    A closed terminal, `timeout` and systemd send these to the whole group. Ray blocks only SIGINT.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in host or not (host and port.isdecimal())):
        raise InputError(f"--address {address}: give the head's HOST:PORT, on one of its nodes.")
    try:
        try:
            if address != "auto":  # tried first, because Ray retries a wrong one for minutes
                socket.create_connection((host.strip("[]"), int(port)), JOIN_TIMEOUT_S).close()
            _init(address=address)
        except (OSError, OverflowError, RuntimeError, ValueError, RayError) as error:
            problem = str(error)
            if isinstance(error, AuthenticationError) or "uthenticat" in problem:
                problem = "it wants its token. Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN."
            raise InputError(f"--address {address}: cannot join Ray there: {problem}") from error
        yield
    finally:
        ray.shutdown()


def _init(**options: Any) -> None:
    """Calls `ray.init`, whose SIGTERM handler exits. Treats that as Ctrl-C, and restores ours."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(logging_level=logging.ERROR, **options)
    except SystemExit as error:
        raise KeyboardInterrupt from error
    finally:
        signal.signal(signal.SIGTERM, handler)


def _shut_down(mark: dict[str, str]) -> None:
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C would leave orphans
    started = marked(mark)
    try:
        # Ray would wait a second for each of its helper processes, which have SIGTERM blocked.
        kill(started & set(psutil.Process().children()), but=("gcs_server", "raylet"))
        ray.shutdown()
    finally:
        kill(started)
        psutil.wait_procs(started, timeout=2)
        signal.signal(signal.SIGINT, handler)


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
