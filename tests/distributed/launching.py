"""Start ranks as a user does, from a command line, on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.distributed.pair import LOOPBACK


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(port):
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def run_python(*arguments, **variables):
    """If it fails or hangs, the ranks that it has started are ended with it."""
    command = [sys.executable, *arguments]
    environment = {**os.environ, **variables, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, start_new_session=True) as process:
        try:
            assert process.wait(timeout=240) == 0
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            raise
