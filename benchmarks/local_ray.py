"""The only way in which tests, docs and benchmarks start Ray.

By default Ray reaches outside the machine: it connects a socket to a public address to find its
own, and asks for cloud metadata even with usage statistics off. `local_ray` turns all that off,
and refuses to run where there is any network to reach. To run a command where there is none:

    python -m benchmarks.local_ray COMMAND ...
"""

import contextlib
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

VERSION = "2.61.0"  # whose connections were traced; trace them again before changing it
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # no probe for its own address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # other users of the machine cannot join
}
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def require_only_loopback():
    others = [name for _, name in socket.if_nameindex() if name != "lo"]
    if others:
        raise RuntimeError(
            f"Ray is started only where loopback is the one network interface, and here are also "
            f"{', '.join(others)}; use make test-ray or make bench-ray"
        )


@contextlib.contextmanager
def local_ray():
    """Yields the module `ray`, running on this machine alone. Import nothing of it before."""
    require_only_loopback()
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads its settings when it is imported, and it has been already")
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home,  # sockets need short paths
        mock.patch.dict(os.environ, ENVIRONMENT, HOME=home, RAY_TMPDIR=home),
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # no queries for cloud metadata
        import ray

        if ray.__version__ != VERSION:
            raise RuntimeError(f"these settings are for Ray {VERSION}, not {ray.__version__}")
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                num_gpus=0,
                resources={"TPU": 0},
                num_cpus=4,
                log_to_driver=False,
                object_store_memory=500_000_000,
            )
            yield ray
        finally:
            ray.shutdown()


def namespace_command():
    """The start of a command that gets a network namespace of its own."""
    failures = []
    for options in (["--net"], ["--net", "--map-root-user"]) if shutil.which("unshare") else ():
        tried = subprocess.run(["unshare", *options, "true"], capture_output=True, text=True)
        if tried.returncode == 0:
            return ["unshare", *options]
        failures.append(f"unshare {' '.join(options)}: {tried.stderr.strip()}")
    sys.exit(
        "Ray was not started: it must run in a network namespace, and none can be made here.\n"
        + "\n".join(failures or ["There is no unshare, which is part of util-linux on Linux."])
        + "\nThat needs root with CAP_SYS_ADMIN, or unprivileged user namespaces."
    )


def bring_loopback_up():
    """What `ip link set lo up` does, since `ip` is often not installed."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def main(command):
    if command[0] == "--inside":
        require_only_loopback()
        bring_loopback_up()
        command = command[1:]
    else:
        again = [sys.executable, "-m", "benchmarks.local_ray", "--inside"]
        command = [*namespace_command(), *again, *command]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
