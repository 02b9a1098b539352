"""Leader election with a Lease.

Two leaders for a moment do no harm, because object names are deterministic and status writes are conditional. The
Kubernetes client library has leader election too, but its asyncio version cannot create a Lease.
"""

import asyncio
import logging
import socket
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

import aiohttp

from rlhf_operator.runtime.cluster import ApiError, Cluster, Object

LEASE_SECONDS = 15
RENEW_DEADLINE_SECONDS = 10
RETRY_SECONDS = 2
CALL_SECONDS = 4

logger = logging.getLogger(__name__)


class Election:
    def __init__(self, cluster: Cluster, lease: str) -> None:
        self._cluster = cluster
        self._namespace, self._name = lease.split("/")
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._seen: Object = {}
        self._seen_at = 0.0

    async def win(self) -> None:
        """Returns once this replica holds the Lease."""
        while not await self._try_to_hold():
            await asyncio.sleep(RETRY_SECONDS)

    async def hold(self) -> None:
        """Keeps renewing the Lease, and returns when it could not be renewed in time."""
        with suppress(TimeoutError):
            while True:
                async with asyncio.timeout(RENEW_DEADLINE_SECONDS):
                    await asyncio.sleep(RETRY_SECONDS)
                    await self.win()

    async def resign(self) -> None:
        """Releases the Lease, so that another replica need not wait for it to expire."""
        with suppress(ApiError, aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(CALL_SECONDS):
                lease = await self._cluster.get("Lease", self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._cluster.replace(lease | {"spec": {}})

    async def _try_to_hold(self) -> bool:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await self._take_if_free()
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                logger.warning("The Lease cannot be reached: %s", str(error) or "timed out")
            return False

    async def _take_if_free(self) -> bool:
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        ours = {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        lease = await self._cluster.get("Lease", self._namespace, self._name)
        if lease is None:
            metadata = {"namespace": self._namespace, "name": self._name}
            lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": ours}
            await self._cluster.create(lease)
            return True
        # Two nodes' clocks may differ, so the Lease's age is how long this replica has seen it unchanged.
        if lease["spec"] != self._seen:
            self._seen, self._seen_at = lease["spec"], time.monotonic()
        held_by_another = lease["spec"].get("holderIdentity", "") not in ("", self._identity)
        if held_by_another and time.monotonic() - self._seen_at < LEASE_SECONDS:
            return False
        await self._cluster.replace(lease | {"spec": ours})
        return True
