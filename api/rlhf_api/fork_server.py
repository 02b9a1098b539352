"""Starts the trainer's fork server, which imports torch, transformers and DeepSpeed once for many phases."""

import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

# Holds the path of the server's socket. A launcher that finds it set asks the server to fork its ranks.
FORK_SERVER_VARIABLE = "RLHF_FORK_SERVER"
_MAX_SOCKET_PATH_BYTES = 107


@contextmanager
def fork_server(environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Runs a server with `environment` until the block ends, and yields the variable that leads launchers to it.

    It yields no variable where a server cannot be had, and launchers then start each rank as a new Python process.
    """
    # Only this user can enter the folder, and so connect.
    with tempfile.TemporaryDirectory(prefix="rlhf-") as folder:
        path = Path(folder, "fork-server")
        if sys.platform != "linux" or len(bytes(path)) > _MAX_SOCKET_PATH_BYTES:
            yield {}
            return
        # The socket listens before the server starts, so a launcher can connect during the imports.
        with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "rlhf_trainer.fork_server", str(listener.fileno())],
                env=environment,
                stdin=subprocess.PIPE,  # closes if this process is killed, which ends the server
                # If an import fails, launchers start their own ranks, which put the same error in the phase's log.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        with server:
            try:
                yield {FORK_SERVER_VARIABLE: str(path)}
            finally:
                server.kill()
