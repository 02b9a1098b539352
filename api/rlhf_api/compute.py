"""Where and how a phase runs. Nothing here is in a phase's key."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlhf_api.base import Settings
from rlhf_api.merge import merge

GPU_RESOURCE = "nvidia.com/gpu"
LABEL_PATTERN = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"

# DeepSpeed settings that the trainer must control, and the field that sets each.
_OWNED_DEEPSPEED_KEYS = {
    "optimizer": "learningRate and weightDecay",
    "scheduler": "learningRateSchedule",
    "gradient_clipping": "maxGradNorm",
    "train_batch_size": "batchSize",
    "train_micro_batch_size_per_gpu": "compute.microBatchTokens",
    "gradient_accumulation_steps": "compute.microBatchTokens",
    "managed_gradient_accumulation": "compute.microBatchTokens",
    "fp16": "compute.precision",
    "bf16": "compute.precision",
    "bfloat16": "compute.precision",
    "amp": "compute.precision",
    "data_types": "compute.precision",
    "torch_autocast": "compute.precision",
    "zero_optimization.compute_grad_norm": "maxGradNorm",
    "zero_optimization.stage": "compute.zeroStage",
    "zero_optimization.offload_optimizer": "compute.offload",
    "zero_optimization.offload_param": "compute.offload",
}
# These split a model or a sequence over ranks, or store weights in a form that we could not sample from or save.
_UNSUPPORTED_DEEPSPEED_KEYS = {
    "hybrid_engine",
    "pipeline",
    "tensor_parallel",
    "expert_parallel",
    "sequence_parallel_size",
    "mics_shard_size",
    "zero_quantized_nontrainable_weights",
}


def _check_quantities(quantities: dict[str, Any]) -> dict[str, Any]:
    for name, quantity in quantities.items():
        if name == GPU_RESOURCE:
            raise ValueError(f"{name} is set by compute.gpusPerNode; remove it here")
        if isinstance(quantity, bool) or not isinstance(quantity, str | int | float):
            raise ValueError(f"{name} must be a quantity such as 4 or 16Gi")
    return quantities


Quantities = Annotated[dict[str, Any], AfterValidator(_check_quantities)]


class Resources(Settings):
    requests: Quantities = {}
    """Resources to reserve for each pod, such as cpu and memory."""
    limits: Quantities = {}
    """Resources that each pod may not exceed, and devices such as RDMA adapters."""


class Compute(Settings):
    nodes: int = Field(1, ge=1, le=1000)
    """Pods in the gang, each on its own node."""
    gpus_per_node: int = Field(0, ge=0, le=64)
    """GPUs for each pod. 0 trains on the CPU."""
    processes_per_node: int | None = Field(None, ge=1, le=64)
    """Ranks in each pod. Unset: gpusPerNode, or 1."""
    node_pool: str | None = Field(None, min_length=1, max_length=63)
    """The node pool to run on, matched against the node label named in the chart's values."""
    resources: Resources = Resources()
    """Requests and limits of the trainer container, other than GPUs."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The type of weights and activations. auto is bf16 where the hardware multiplies it natively, else fp32."""
    zero_stage: int | None = Field(None, ge=0, le=3)
    """The DeepSpeed ZeRO stage. Unset: 2; or 3 when parameters are offloaded, or 2 is estimated not to fit the GPUs."""
    offload: list[Literal["optimizer", "parameters", "frozen"]] = Field([], max_length=3)
    """What to keep in host memory: optimizer state, parameters (ZeRO-3), frozen reference and reward models."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass instead of keeping its activations."""
    micro_batch_tokens: int = Field(8192, ge=1)
    """Tokens in one forward pass on one rank. It sets activation memory, and does not change the result."""
    deepspeed: dict[str, Any] = {}
    """Merged over the generated DeepSpeed config. Optimiser, schedule, batch and precision keys are refused."""
    queue: str | None = Field(None, pattern=LABEL_PATTERN, max_length=63)
    """A Kueue LocalQueue. The Jobs stay suspended until Kueue admits them, and preemption is a free interruption."""
    pod_template: dict[str, Any] = {}
    """Merged over the generated pod template, lists by name. The container is called trainer."""

    @model_validator(mode="after")
    def _check_deepspeed_keys(self) -> Self:
        zero = self.deepspeed.get("zero_optimization", {})
        if not isinstance(zero, dict):
            raise ValueError("deepspeed.zero_optimization must be a mapping")
        if unsupported := _UNSUPPORTED_DEEPSPEED_KEYS & {*self.deepspeed, *zero}:
            raise ValueError(f"deepspeed sets {min(unsupported)}, which this trainer cannot work with; remove it")
        for key in [*self.deepspeed, *(f"zero_optimization.{name}" for name in zero)]:
            if key in _OWNED_DEEPSPEED_KEYS:
                raise ValueError(f"deepspeed.{key} is set by {_OWNED_DEEPSPEED_KEYS[key]}; use that instead")
        return self

    @property
    def processes(self) -> int:
        return self.processes_per_node or self.gpus_per_node or 1

    @property
    def stage(self) -> int:
        if self.zero_stage is not None:
            return self.zero_stage
        return 3 if "parameters" in self.offload else 2

    def overridden_by(self, other: "Compute", field: str) -> "Compute":
        """A mapping that `other` sets is merged over ours, or clears ours if it is empty. Other fields replace ours."""
        given = {name: getattr(other, name) for name in other.model_fields_set}
        for name in ("pod_template", "deepspeed"):
            if given.get(name):
                given[name] = merge(getattr(self, name), given[name], f"{field}.{Compute.model_fields[name].alias}")
        if other.resources.requests or other.resources.limits:
            requests, limits = other.resources.requests, other.resources.limits
            given["resources"] = self.resources.model_copy(
                update={"requests": self.resources.requests | requests, "limits": self.resources.limits | limits}
            )
        return self.model_copy(update=given)


class EnvVar(Settings):
    name: str = Field(min_length=1)
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: dict[str, Any] | None = None
    """Where its value comes from, as in a pod spec."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.value is not None and self.value_from is not None:
            raise ValueError("value and valueFrom are both set; keep one")
        return self


class ObjectReference(Settings):
    name: str = Field(min_length=1)
    """The object's name, in the job's namespace."""
    optional: bool | None = None
    """Whether pods may start without it."""


class EnvFromSource(Settings):
    secret_ref: ObjectReference | None = None
    """A Secret whose keys become variables."""
    config_map_ref: ObjectReference | None = None
    """A ConfigMap whose keys become variables."""
    prefix: str | None = None
    """Put before each variable's name."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.secret_ref is None) == (self.config_map_ref is None):
            raise ValueError("set exactly one of secretRef and configMapRef")
        return self


class Checkpoint(Settings):
    every_steps: int | None = Field(None, ge=1)
    """Save a checkpoint after this many steps, besides everyMinutes."""
    every_minutes: float = Field(15, gt=0)
    """Save a checkpoint once this long has passed without one."""
    keep: int = Field(2, ge=1)
    """How many of a phase's newest checkpoints to keep. All go once the phase has succeeded."""
    grace_seconds: int = Field(300, ge=1, le=86400)
    """How long the ranks may take to save a checkpoint when they are told to stop."""


class Storage(Settings):
    claim_name: str | None = Field(None, pattern=LABEL_PATTERN, max_length=253)
    """A PersistentVolumeClaim, mounted at /workspace. Several nodes need ReadWriteMany. Unset: <name>-runs."""
    size: str | None = Field(None, pattern=r"^[1-9][0-9]{0,8}([.][0-9]{1,3})?[MGTP]i?$")
    """Such as 500Gi. The operator creates the claim if it is missing, and never deletes it."""
    storage_class_name: str | None = Field(None, pattern=LABEL_PATTERN, max_length=253)
    """The class of a claim that is created. Unset: the cluster's default."""
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] | None = None
    """The mode of a claim that is created. Unset: ReadWriteMany if any phase has several nodes."""

    @model_validator(mode="after")
    def _names_or_describes_a_claim(self) -> Self:
        if self.size is None and self.claim_name is None:
            raise ValueError("set claimName to use a claim of yours, or size to have one created")
        if self.size is None and (self.storage_class_name or self.access_mode):
            raise ValueError("storageClassName and accessMode are for a claim that is created; add size")
        return self


class FileSource(Settings):
    config_map: str = Field(pattern=LABEL_PATTERN, max_length=253)
    """A ConfigMap in the job's namespace. Each of its keys is a file."""
    folder: str | None = Field(None, pattern=r"^[-_A-Za-z0-9][-_.A-Za-z0-9]*(/[-_A-Za-z0-9][-_.A-Za-z0-9]*)*$")
    """The relative folder in which the manifest's paths find these files. Unset: the top."""
