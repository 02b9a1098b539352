"""The format of the trainer's log lines, which the trainer writes and `rlhf run` reads."""

import logging
import re
import sys

# For example: 2026-03-01 14:02:11 [rank 0] WARNING: CUDA graphs are off
_FORMAT = "%(asctime)s [{source}] %(levelname)s: %(message)s"
# The time and the source are optional, so that a reward function can warn with print("WARNING: ...").
_WARNING = re.compile(r"(?:[\d: -]{19} \[[^\]]*\] )?(WARNING: .*)")


class _StandardOutput(logging.Handler):
    """Looks sys.stdout up for each line, so that it follows redirect_stdout and a notebook's cells."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stdout.write(self.format(record) + "\n")
        sys.stdout.flush()


def configure_logging(source: str) -> None:
    """Sends the trainer's log to standard output. `source` names this process, such as "rank 3" or "launcher"."""
    handler = _StandardOutput()
    handler.setFormatter(logging.Formatter(_FORMAT.format(source=source), "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("rlhf_trainer")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def warning_in(line: str) -> str | None:
    """If the log line is a warning, returns it without its time and source."""
    match = _WARNING.match(line)
    return match[1] if match else None
