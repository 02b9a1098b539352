"""Keeps credentials out of messages and logs, which more people can read than may read a Secret."""

import re
from collections.abc import Collection, Mapping

REDACTED = "[redacted]"
# A shorter value, such as 1 or true, would blank out ordinary text.
MIN_SECRET_LENGTH = 8

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH|(API)?KEY)(_|$)", re.IGNORECASE)
# HF_TOKEN_PATH and the like say where a secret is, and that helps to find a mistake.
_POINTER_NAME = re.compile(r"_(PATH|FILE|DIR|SOCK)$", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s'\"]{1,1024}(?=@)")


def is_credential(name: str, value: str) -> bool:
    """Whether a variable looks as if it holds one."""
    return (_has_secret_name(name) and len(value) >= MIN_SECRET_LENGTH) or bool(_URL_CREDENTIALS.search(value))


class Redactor:
    def __init__(self, variables: Mapping[str, str], secret_names: Collection[str] = ()) -> None:
        """`secret_names` are variables that are known to come from a Secret, whatever they are called."""
        values = [value for name, value in variables.items() if name in secret_names or _has_secret_name(name)]
        # Line by line, because a log is: a private key has many.
        lines = {line.strip() for value in values for line in value.splitlines()}
        self._secrets = sorted((line for line in lines if len(line) >= MIN_SECRET_LENGTH), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return _URL_CREDENTIALS.sub(REDACTED, text)


def without_credentials(reference: str) -> str:
    """A path or an address as it may be published: a URL loses its user, password and query."""
    if not reference.startswith(("http://", "https://")):
        return _URL_CREDENTIALS.sub(REDACTED, reference)
    return _URL_CREDENTIALS.sub(REDACTED, reference).partition("?")[0]


def _has_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _POINTER_NAME.search(name)
