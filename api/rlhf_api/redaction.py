"""Removes credentials from messages and logs, because more people can read those than may read a Secret."""

import re
from collections.abc import Collection, Mapping

REDACTED = "[redacted]"
# A shorter value, such as 1 or true, would blank out ordinary text.
MIN_SECRET_LENGTH = 8

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH|(API)?KEY)(_|$)", re.IGNORECASE)
# HF_TOKEN_PATH and the like hold a secret's location, not its value, and help with debugging.
_POINTER_NAME = re.compile(r"_(PATH|FILE|DIR|SOCK)$", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s'\"]{1,1024}(?=@)")


def is_credential(name: str, value: str) -> bool:
    """Returns whether an environment variable's name or value looks like a credential."""
    return (_has_secret_name(name) and len(value) >= MIN_SECRET_LENGTH) or bool(_URL_CREDENTIALS.search(value))


class Redactor:
    def __init__(self, variables: Mapping[str, str], secret_names: Collection[str] = ()) -> None:
        """`secret_names` lists variables that come from a Secret. Their values are redacted whatever their names."""
        values = [value for name, value in variables.items() if name in secret_names or _has_secret_name(name)]
        # Logs are redacted line by line, so each line of a multi-line secret, such as a private key, is matched alone.
        lines = {line.strip() for value in values for line in value.splitlines()}
        self._secrets = sorted((line for line in lines if len(line) >= MIN_SECRET_LENGTH), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
        return _URL_CREDENTIALS.sub(REDACTED, text)


def without_credentials(reference: str) -> str:
    """Returns a path or URL that is safe to publish: a URL's user, password and query string are removed."""
    if not reference.startswith(("http://", "https://")):
        return _URL_CREDENTIALS.sub(REDACTED, reference)
    return _URL_CREDENTIALS.sub(REDACTED, reference).partition("?")[0]


def _has_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _POINTER_NAME.search(name)
