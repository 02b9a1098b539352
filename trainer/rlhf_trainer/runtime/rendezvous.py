"""How the ranks of a phase find each other: rank 0 serves torch's key-value store, and the others connect to it."""

import os
import socket
import time
from datetime import timedelta
from typing import Any

from rlhf_api.runs import RENDEZVOUS_PORT, PhaseRequest, write_atomically
from rlhf_trainer.runtime.scratch import Scratch

# Added to startTimeoutSeconds, so that the operator reports a pod that never starts first: it knows the cause.
RENDEZVOUS_MARGIN_SECONDS = 120
POLL_SECONDS = 0.01


def timeout_seconds(request: PhaseRequest) -> float:
    return request.spec.start_timeout_seconds + RENDEZVOUS_MARGIN_SECONDS


def meet_ranks(request: PhaseRequest, scratch: Scratch) -> Any:
    """Waits until every rank has started, and sets MASTER_ADDR and MASTER_PORT for torch.distributed.

    The caller must keep the returned store for as long as the phase runs, since on rank 0 it is the server.
    """
    from torch.distributed import DistStoreError, TCPStore  # here, since the launcher imports this module

    is_leader, size = os.environ["RANK"] == "0", int(os.environ["WORLD_SIZE"])
    host, port, listener = request.leader_host or "", RENDEZVOUS_PORT, None
    if request.nodes == 1:
        host = "127.0.0.1"
        if is_leader:  # any free port, so that several runs can share a machine
            with socket.create_server((host, 0)) as server:
                write_atomically(scratch.port, str(server.getsockname()[1]))
                listener = server.detach()
        while not scratch.port.exists():  # if rank 0 fails first, the launcher ends this rank
            time.sleep(POLL_SECONDS)
        port = int(scratch.port.read_text())
    timeout = timedelta(seconds=timeout_seconds(request))
    # multi_tenant lets init_process_group share this server instead of binding the port again.
    store = TCPStore(host, port, is_master=is_leader, timeout=timeout, multi_tenant=True, master_listen_fd=listener)
    if store.add("rlhf/arrived", 1) == size:
        store.set("rlhf/complete", "")
    try:
        store.wait(["rlhf/complete"])
    except DistStoreError:
        raise TimeoutError(
            f"Not all of the {size} ranks had started after {timeout.total_seconds():.0f} s, which is "
            f"spec.startTimeoutSeconds plus {RENDEZVOUS_MARGIN_SECONDS} s. See the logs of the other nodes."
        ) from None
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    return store
