"""Tracks which of the chart's watchNamespaces the operator can read.

Deleting a namespace also deletes the operator's Role in it. The other namespaces must still be served.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus

import aiohttp

from rlhf_operator.runtime.cluster import ApiError, Cluster

# kopf gives up on a forbidden watch after a minute, so the check must come well before that.
CHECK_SECONDS = 15

logger = logging.getLogger(__name__)


class Scope:
    def __init__(self, cluster: Cluster, wanted: Sequence[str]) -> None:
        self._cluster, self._wanted = cluster, wanted
        self.namespaces = list(wanted)  # empty means all namespaces

    async def check(self) -> bool:
        """Updates `namespaces` and returns whether it changed. Raises if none is readable, or if the CRD is missing."""
        if not self._wanted:
            await self._cluster.readable(None)
            return False
        before, refusals = self.namespaces, {}
        for namespace in self._wanted:
            try:
                await self._cluster.readable(namespace)
            except ApiError as error:
                refusals[namespace] = error
                if error.status != HTTPStatus.FORBIDDEN or refusals.keys() == set(self._wanted):
                    raise
        self.namespaces = [namespace for namespace in self._wanted if namespace not in refusals]
        for namespace in refusals.keys() & before:
            logger.warning("Not serving %s until the chart's Role is back: %s", namespace, refusals[namespace])
        return self.namespaces != before

    async def until_changed(self) -> None:
        while True:
            with suppress(ApiError, aiohttp.ClientError, TimeoutError):
                if self._wanted and await self.check():
                    return
            await asyncio.sleep(CHECK_SECONDS)
