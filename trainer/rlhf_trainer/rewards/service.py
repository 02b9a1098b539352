"""The `url` reward, which posts responses to a web service and retries when the service is busy."""

import json
import os
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import chain
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError

from rlhf_api.outcomes import InvalidData, InvalidSpec, Unreachable
from rlhf_api.redaction import REDACTED, without_credentials
from rlhf_api.renames import renamed_keywords
from rlhf_api.rewards import RewardTerm
from rlhf_trainer.rewards.completion import Completion, describe_batch, keywords
from rlhf_trainer.rewards.groups import batches_of_groups
from rlhf_trainer.runtime.heartbeat import Cancelled

USUAL_TIMEOUT_SECONDS = 60.0
BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30
MAX_RETRY_AFTER_SECONDS = 300
MAX_ANSWER_BYTES = 64 * 2**20
QUOTED_FROM_BYTES = 2**16
POLL_SECONDS = 0.2
RETRIED_STATUSES = frozenset({408, 429, *range(500, 600)})

# Ranks must not retry in step. The global stream is seeded, and forked ranks would share a Random's state.
_JITTER = random.SystemRandom()


def read_token(term: RewardTerm, field: str) -> str | None:
    if term.token_env is None:
        return None
    token = os.environ.get(term.token_env, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InvalidSpec(
            f"{field}.tokenEnv: {term.token_env} is not set, or is not one line of ASCII. "
            "Export it, or on a cluster take it from a Secret in spec.env or spec.envFrom."
        )
    return token


class Service:
    @renamed_keywords(pulse="beat")
    def __init__(self, term: RewardTerm, field: str, patience: float, beat: Callable[[], object]) -> None:
        """`patience` is the time limit in seconds for scoring all of this rank's responses, retries included."""
        self._term, self._url, self._token = term, term.url or "", read_token(term, field)
        self._timeout, self._patience, self._beat = term.timeout_seconds or USUAL_TIMEOUT_SECONDS, patience, beat
        self._who = f"The reward {term.name} ({without_credentials(self._url)})"
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=term.concurrency))

    def __call__(self, share: Sequence[Completion]) -> list[Any]:
        batches, due = batches_of_groups(share, self._term.batch_size), time.monotonic() + self._patience
        pool = ThreadPoolExecutor(self._term.concurrency)
        try:
            contents = ([share[index] for index in batch] for batch in batches)
            asked = {pool.submit(self._ask, batch): batch for batch in contents}
            while True:
                done, waiting = wait(asked, POLL_SECONDS, FIRST_EXCEPTION)
                answers = [request.result() for request in asked if request in done]
                if not waiting:
                    scores = dict(zip(chain(*batches), chain(*answers), strict=True))
                    return [scores[index] for index in range(len(share))]
                if time.monotonic() > due:
                    late = next(batch for request, batch in asked.items() if request in waiting)
                    raise Unreachable(
                        f"{self._who} had not scored all of the step's responses within {self._patience:g} s"
                        f"{_about(late)}"
                    )
                if not self._beat():
                    raise Cancelled
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, batch: Sequence[Completion]) -> list[Any]:
        status, body = self._post_with_retries(batch)
        if status != 200:
            advice = "; check tokenEnv" if status in (401, 403) else ""
            raise InvalidData(f"{self._who} answered {status} ({self._quote(body)!r}{advice}){_about(batch)}")
        try:
            rewards = json.loads(body)["rewards"]
        except (ValueError, LookupError, TypeError, RecursionError):
            rewards = None
        if not isinstance(rewards, list) or len(rewards) != len(batch):
            shape = f'{{"rewards": [...]}} with {len(batch)} entries'
            raise InvalidData(f"{self._who} must answer {shape}, but answered {self._quote(body)!r}{_about(batch)}")
        return rewards

    def _post_with_retries(self, batch: Sequence[Completion]) -> tuple[int, bytes]:
        content, retries, pause = json.dumps(keywords(batch)).encode(), self._term.retries, 0.0
        for attempt in range(retries + 1):
            time.sleep(pause)
            pause = min(BACKOFF_SECONDS * 2**attempt, MAX_BACKOFF_SECONDS) * _JITTER.uniform(0.5, 1)
            try:
                status, body, retry_after = self._post(content)
            except requests.RequestException as error:
                # The exception's text is not shown, because it quotes the URL's query, which may hold an API key.
                timed_out = "timed out" in str(error) or isinstance(error, requests.Timeout)
                problem = (
                    f"gave no answer within {self._timeout:g} s" if timed_out else f"failed with {type(error).__name__}"
                )
                continue
            if status not in RETRIED_STATUSES:
                return status, body
            problem, pause = f"answered {status} ({self._quote(body)!r})", max(pause, _seconds_until(retry_after))
        raise Unreachable(f"{self._who} {problem}, after {retries} retries{_about(batch)}")

    def _quote(self, body: bytes) -> str:
        """Returns the start of a response body, without the token and the URL's query, which error pages may echo."""
        text = body[:QUOTED_FROM_BYTES].decode(errors="replace")
        for secret in filter(None, (self._token, self._url.partition("?")[2])):
            text = text.replace(secret, REDACTED)
        return text[:200]

    def _post(self, content: bytes) -> tuple[int, bytes, str]:
        with self._session.post(
            self._url,
            content,
            headers={"Content-Type": "application/json"},
            auth=self._authorise if self._token else None,
            timeout=self._timeout,
            allow_redirects=False,  # a redirect would send the token and the responses to another address
            stream=True,
        ) as answer:
            body, due = bytearray(), time.monotonic() + self._timeout
            # requests' timeout only limits the wait between two bytes, so read in chunks and check the total time.
            while chunk := _read_some(answer):
                if time.monotonic() > due:
                    raise requests.Timeout
                body += chunk
                if len(body) > MAX_ANSWER_BYTES:
                    raise InvalidData(f"{self._who} answered with more than {MAX_ANSWER_BYTES // 2**20} MiB.")
            return answer.status_code, bytes(body), answer.headers.get("Retry-After", "0")

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request


def _seconds_until(retry_after: str) -> float:
    """Returns the wait that a Retry-After header asks for. The header holds either seconds or a date."""
    for parse in (float, lambda date: parsedate_to_datetime(date).timestamp() - time.time()):
        with suppress(ValueError, OverflowError):
            return min(max(0.0, parse(retry_after)), MAX_RETRY_AFTER_SECONDS)
    return 0.0


def _read_some(answer: requests.Response) -> bytes:
    try:
        return answer.raw.read1(2**20, decode_content=True)
    except HTTPError as error:
        raise requests.ConnectionError(error) from None


def _about(batch: Sequence[Completion]) -> str:
    return f", for {describe_batch(batch)}."
