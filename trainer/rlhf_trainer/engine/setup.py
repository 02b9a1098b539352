"""Starting DeepSpeed: the process group, and the config of each engine."""

import gc
import logging
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from rlhf_api.compute import Compute
from rlhf_api.renames import renamed_keywords
from rlhf_trainer.runtime.heartbeat import Heartbeat
from rlhf_trainer.runtime.ranks import Ranks

# DeepSpeed's default of 5e8 allocates gigabytes for every engine, whatever the model's size.
BUCKET_ELEMENTS = {"cpu": 2**23, "cuda": 2**27}
COLLECTIVE_MARGIN_SECONDS = 300


@dataclass(frozen=True)
class Placement:
    """Where and how every model of a phase runs."""

    ranks: Ranks
    compute: Compute
    dtype: torch.dtype


@renamed_keywords(vigil="heartbeat")
def join_ranks(device: torch.device, heartbeat: Heartbeat, stall_seconds: int) -> Ranks:
    deepspeed.utils.logger.setLevel(logging.WARNING)
    # ZeRO-3 would print this for every collective.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if not dist.is_initialized():
        gc.freeze()  # DeepSpeed collects garbage dozens of times as it starts; this spares it all that was imported
    # Left on, this shared-memory collective is compiled at every start on a CPU, which takes 40 s and a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Longer than the watchdog waits, which says more about a hang than a collective's timeout does.
    timeout = timedelta(seconds=stall_seconds + COLLECTIVE_MARGIN_SECONDS)
    backend = "nccl" if device.type == "cuda" else "gloo"
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False, timeout=timeout)
    heartbeat.connect(dist.distributed_c10d._get_default_store())
    heartbeat.beat()
    return Ranks(dist.get_rank(), dist.get_world_size(), device, heartbeat)


def training_config(placement: Placement, max_grad_norm: float) -> dict[str, Any]:
    offload = placement.compute.offload
    return _config(placement, "optimizer" in offload, "parameters" in offload) | {"gradient_clipping": max_grad_norm}


def frozen_config(placement: Placement) -> dict[str, Any]:
    return _config(placement, False, "frozen" in placement.compute.offload)


def _config(placement: Placement, offload_optimizer: bool, offload_parameters: bool) -> dict[str, Any]:
    device, overrides = placement.ranks.device, placement.compute.deepspeed
    bucket = BUCKET_ELEMENTS[device.type]
    zero = {"stage": placement.compute.stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    # DeepSpeed all-reduces either way. This spares two copies of each bucket, but sums first, too much for fp16.
    if placement.compute.stage < 3 and placement.dtype != torch.float16:
        zero["reduce_scatter"] = False
    host = {"device": "cpu", "pin_memory": device.type == "cuda"}
    offloads = {"offload_optimizer": offload_optimizer, "offload_param": offload_parameters}
    return {
        "train_micro_batch_size_per_gpu": 1,
        # The number of micro-batches follows from each step's tokens.
        "managed_gradient_accumulation": False,
        "bf16": {"enabled": placement.dtype == torch.bfloat16},
        "fp16": {"enabled": placement.dtype == torch.float16, "hysteresis": 1},
        # torch's fused AdamW also runs in host memory, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
        **overrides,
        "zero_optimization": {
            **zero,
            **{name: host for name, wanted in offloads.items() if wanted},
            **overrides.get("zero_optimization", {}),
        },
    }
