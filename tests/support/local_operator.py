"""Runs the operator as a process on this machine, and relays its connections so that a test can break them."""

import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from kubectl import api_proxy as api_proxy


@dataclass(frozen=True)
class LocalOperator:
    process: subprocess.Popen
    port: int

    def metrics(self):
        """Returns the operator's Prometheus metrics, or "" while the operator is not serving them yet."""
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self.port}/metrics", timeout=30) as answer:
            return answer.read().decode()
        return ""


@contextmanager
def reserved_port():
    """Yields a port for a server that sets SO_REUSEADDR, as aiohttp's and Go's do.

    The port stays bound, though not listening, so the kernel gives it to no other process in the meantime.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def local_operator(kubeconfig, **settings):
    """Yields the running operator. `settings` are fields of OperatorSettings, as text."""
    with reserved_port() as port:
        variables = {f"RLHF_{name.upper()}": value for name, value in (settings | {"metrics_port": str(port)}).items()}
        environment = os.environ | variables | {"KUBECONFIG": str(kubeconfig)}
        with subprocess.Popen([sys.executable, "-m", "rlhf_operator"], env=environment) as process:
            try:
                yield LocalOperator(process, port)
            finally:
                process.terminate()


class Relay:
    """Forwards TCP connections to a local port, and can stall or drop them."""

    def __init__(self, port):
        self._port, self._sockets, self._silenced, self._down = port, set(), set(), False
        self._server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def write_kubeconfig(self, path):
        server = f"http://127.0.0.1:{self._server.getsockname()[1]}"
        config = {
            "current-context": "relay",
            "contexts": [{"name": "relay", "context": {"cluster": "relay", "user": "relay"}}],
            "clusters": [{"name": "relay", "cluster": {"server": server}}],
            "users": [{"name": "relay", "user": {}}],
        }
        path.write_text(json.dumps(config))
        return path

    def silence(self):
        """Discards all further data on the open connections, without closing them. New connections work."""
        self._silenced = set(self._sockets)

    @contextmanager
    def down(self):
        """Closes the open connections, and refuses new ones until the block ends."""
        self._down = True
        for end in list(self._sockets):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        yield
        self._down = False

    def close(self):
        with self.down():
            self._server.shutdown(socket.SHUT_RDWR)
            self._server.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._server.accept()[0]:
                if self._down:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets |= {near, far}
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if source not in self._silenced:
                    sink.sendall(data)
            if source not in self._silenced:
                sink.shutdown(socket.SHUT_RDWR)
