"""Sampling on the learner's own ranks, each of which takes a share of the requests."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from rlhf_trainer.rollout.engine import Response
from rlhf_trainer.rollout.generator import Generator, Request
from rlhf_trainer.runtime.ranks import Ranks


class DistributedGenerator:
    """Call it on every rank with the same requests. Every rank gets all responses, however many ranks there are."""

    def __init__(
        self, local: Generator, ranks: Ranks, whole_weights: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """`whole_weights` is a context manager that gathers the ZeRO-3 shards of `local` while it samples."""
        self._local, self._ranks, self._whole_weights = local, ranks, whole_weights

    def generate(self, requests: Sequence[Request]) -> list[Response]:
        """Raises Cancelled on every rank if any was asked to stop, since its responses may be unfinished."""
        with self._whole_weights():
            responses = self._ranks.map_shares(self._generate_share, requests)
            self._ranks.abandon_if_stopping()
        return responses

    def _generate_share(self, requests: Sequence[Request]) -> list[Response]:
        # Every rank gets every log-prob, and an array of float32 takes an eighth of a list's memory.
        return [Response(item.tokens, array("f", item.logprobs)) for item in self._local.generate(requests)]

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._local.load(weights)
