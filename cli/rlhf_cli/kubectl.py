"""Talks to the cluster by running the user's own kubectl, so their kubeconfig and permissions apply."""

import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rlhf_api.spec import GROUP, NAME_PATTERN, NAME_RULE, PLURAL
from rlhf_api.status import Status
from rlhf_cli.errors import CommandError

POLL_SECONDS = 2


@dataclass(frozen=True)
class StoredJob:
    metadata: dict[str, Any]
    spec: dict[str, Any]
    status: Status

    @property
    def seen(self) -> bool:
        """Whether the operator has seen the current spec, so that the status describes it."""
        return bool(self.status.observed_generation == self.metadata["generation"])

    @property
    def ended(self) -> bool:
        return self.seen and self.status.phase in ("Succeeded", "Failed")


@dataclass(frozen=True)
class Kubectl:
    namespace: str | None = None
    context: str | None = None

    def job(self, name: str) -> StoredJob:
        if not re.fullmatch(NAME_PATTERN, name):
            raise CommandError(f"{name!r} is no job's name: it {NAME_RULE}")
        stored = self.get(f"{PLURAL}.{GROUP}", name)
        return StoredJob(stored["metadata"], stored["spec"], Status.model_validate(stored.get("status", {})))

    def get(self, *arguments: str) -> Any:
        return json.loads(self("get", *arguments, "--output=json"))

    def __call__(self, *arguments: str, feed: str = "") -> str:
        done = subprocess.run(self._command(arguments), input=feed, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise _failure(done.stderr)
        return done.stdout

    @contextmanager
    def streaming(self, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        """Yields a running kubectl process. If kubectl fails, its error is raised on exit, in place of any other."""
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors:
            pipe = subprocess.PIPE
            process = subprocess.Popen(self._command(arguments), stdin=pipe, stdout=pipe, stderr=errors)
            try:
                yield process
                process.communicate()
            finally:
                process.kill()
                if process.wait() > 0:
                    errors.seek(0)
                    raise _failure(errors.read())

    def _command(self, arguments: tuple[str, ...]) -> list[str]:
        if not shutil.which("kubectl"):
            raise CommandError("This command needs kubectl on PATH")
        chosen = {"namespace": self.namespace, "context": self.context}
        return ["kubectl", *(f"--{name}={value}" for name, value in chosen.items() if value), *arguments]


def _failure(errors: str) -> CommandError:
    return CommandError("\n".join(errors.strip().splitlines()[-3:]) or "kubectl failed and gave no reason")
