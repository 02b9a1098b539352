"""Whether the Python files that come with a model may run. Off, unless the job that this process serves says so."""

from contextvars import ContextVar

TRUST_REMOTE_CODE = ContextVar("trust_remote_code", default=False)
