"""Chooses the ZeRO stage that fits the GPUs at hand, for a phase whose spec sets none."""

import logging

import torch

from rlhf_api.compute import Compute
from rlhf_api.memory import Setup, with_default_stage
from rlhf_api.runs import PhaseRequest
from rlhf_api.spec import GangPhase
from rlhf_trainer.runtime.ranks import Ranks

logger = logging.getLogger(__name__)


def fitting_compute(request: PhaseRequest, phase: GangPhase, ranks: Ranks, dtype: torch.dtype) -> Compute:
    spec, compute = request.spec, request.spec.compute_for(phase)
    if ranks.device.type != "cuda" or not (findings := ranks.from_leader(request.prepared.read_findings)):
        return compute
    smallest = min(ranks.gather(torch.cuda.get_device_properties(ranks.device).total_memory))
    asked = Setup.of(spec, phase, on_gpu=True, ranks=ranks.size, weight_bytes=dtype.itemsize)
    stage = with_default_stage(spec, phase, findings, asked, smallest).stage
    if stage != asked.stage and ranks.is_leader:
        logger.info(f"Using ZeRO-{stage}: by the estimate, ZeRO-{asked.stage} does not fit {smallest / 2**30:.0f} GiB.")
    return compute.model_copy(update={"zero_stage": stage})
