"""The error with which a command stops."""

from rlhf_api.outcomes import Outcome

BAD_INPUT = Outcome.INVALID_SPEC.exit_code


class CommandError(Exception):
    """An error whose message is shown to the user without a traceback."""

    def __init__(self, message: str, exit_code: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = exit_code
