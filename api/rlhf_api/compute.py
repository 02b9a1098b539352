"""The settings for where and how a phase runs. None is part of a cache key, so changing one never retrains."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlhf_api.base import Settings
from rlhf_api.merge import merge
from rlhf_api.scheduling import LABEL_PATTERN as LABEL_PATTERN  # released under this module's path
from rlhf_api.scheduling import JobMetadata, Scheduler

GPU_RESOURCE = "nvidia.com/gpu"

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
    "torch_autocast": "compute.precision",
    "zero_optimization.compute_grad_norm": "maxGradNorm",
    "zero_optimization.stage": "compute.zeroStage",
    "zero_optimization.offload_optimizer": "compute.offload",
    "zero_optimization.offload_param": "compute.offload",
}
_FLOAT32_SUMS = {"grad_accum_dtype": "fp32"}
# These split a model or a sequence over ranks, or store weights in a form that cannot be sampled from or saved.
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
    """The resources to reserve for each pod, such as {cpu: 4, memory: 16Gi}."""
    limits: Quantities = {}
    """The resource limits of each pod. Request devices such as RDMA adapters here, but GPUs with gpusPerNode."""


class Compute(Settings):
    nodes: int = Field(1, ge=1, le=1000)
    """The number of pods that train together, each on its own node."""
    min_nodes: int | None = Field(None, ge=1, le=1000)
    """On a cluster: if `nodes` cannot be had, go on from the checkpoint with as few as this, and grow back when they
    can. The result is the same, to rounding. It cannot be used with a Kueue queue. Unset: wait for all of them.
    """
    gpus_per_node: int = Field(0, ge=0, le=64)
    """The number of GPUs for each pod. 0 trains on the CPU."""
    gpu_resource: str = Field(GPU_RESOURCE, pattern=r"^[a-z0-9][-.a-z0-9]*/[A-Za-z0-9][-_.A-Za-z0-9]*$", max_length=316)
    """The resource that gpusPerNode asks for, such as nvidia.com/mig-3g.40gb or nvidia.com/gpu.shared."""
    gpu_memory: str | None = Field(None, pattern=r"^[1-9][0-9]{0,3}([.][0-9]{1,3})?Gi$")
    """The memory of each of the cluster's GPUs, such as 80Gi. With it, prepare refuses a phase that cannot fit before
    any GPU is requested, and `rlhf inspect` compares its estimate with it. Training goes by the real device.
    """
    processes_per_node: int | None = Field(None, ge=1, le=64)
    """The number of training processes (ranks) in each pod. Unset: gpusPerNode, or 1 without GPUs."""
    node_pool: str | None = Field(None, min_length=1, max_length=63)
    """The node pool to run on: a value of the node label that the Helm value nodePoolLabel names."""
    resources: Resources = Resources()
    """The resource requests and limits of the trainer container, other than GPUs."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of weights and activations. auto picks bf16 on GPUs that support it, on Intel CPUs with AMX and on AMD
    CPUs with AVX-512 BF16. Elsewhere it picks fp32, which is faster there.
    """
    zero_stage: int | None = Field(None, ge=0, le=3)
    """The DeepSpeed ZeRO stage. Unset: 2, or 3 if parameters are offloaded or the memory estimate says that stage 2
    would not fit, or an attempt has run out of memory. A single CPU rank gets 0, unless `offload` or `deepspeed` is
    set.
    """
    offload: list[Literal["optimizer", "parameters", "frozen"]] = Field([], max_length=3)
    """The state to keep in host memory instead of on the GPU. optimizer: the optimizer state. parameters: the trained
    weights, which needs ZeRO-3. frozen: the reference and reward models.
    """
    gradient_checkpointing: bool = False
    """Save memory by recomputing each layer's activations in the backward pass instead of storing them. If this is
    unset, it is turned on where memory is short.
    """
    micro_batch_tokens: int = Field(8192, ge=1)
    """The number of tokens in one forward pass on one rank. Gradients are accumulated over as many passes as the batch
    needs, so a lower value saves activation memory and does not change the result. If this is unset, it is lowered
    where memory is short.
    """
    deepspeed: dict[str, Any] = {}
    """DeepSpeed settings to merge over the generated config. Settings for the optimizer, the scheduler, batch sizes and
    precision are refused, because other fields control them.
    """
    queue: str | None = Field(None, pattern=LABEL_PATTERN, max_length=63)
    """The name of a Kueue LocalQueue. Each Job stays suspended until Kueue admits it. A preemption does not count
    against maxRestarts.
    """
    scheduler: Scheduler | None = None
    """A gang scheduler, which gives nodes to all of a phase's pods or to none, such as {kind: volcano, queue:
    research}. The time for which it holds them back does not count against startTimeoutSeconds.
    """
    job_metadata: JobMetadata = JobMetadata()
    """Labels and annotations for the Kubernetes Jobs."""
    pod_template: dict[str, Any] = {}
    """A partial pod template to merge over the generated one, for example to add tolerations. List items are matched by
    name, and the container is named trainer. null, or {$patch: delete}, removes a generated field.
    """

    @model_validator(mode="after")
    def _check_deepspeed_keys(self) -> Self:
        zero = self.deepspeed.get("zero_optimization", {})
        if not isinstance(zero, dict):
            raise ValueError("deepspeed.zero_optimization must be a mapping")
        if unsupported := _UNSUPPORTED_DEEPSPEED_KEYS & {*self.deepspeed, *zero}:
            raise ValueError(f"deepspeed sets {min(unsupported)}, which this trainer cannot work with; remove it")
        if self.deepspeed.get("data_types", _FLOAT32_SUMS) != _FLOAT32_SUMS:
            raise ValueError("deepspeed.data_types can only be {grad_accum_dtype: fp32}; use compute.precision instead")
        for key in [*self.deepspeed, *(f"zero_optimization.{name}" for name in zero)]:
            if key in _OWNED_DEEPSPEED_KEYS:
                raise ValueError(f"deepspeed.{key} is set by {_OWNED_DEEPSPEED_KEYS[key]}; use that instead")
        return self

    @property
    def processes(self) -> int:
        return self.processes_per_node or self.gpus_per_node or 1

    @property
    def fewest_nodes(self) -> int:
        return min(self.min_nodes or self.nodes, self.nodes)

    @property
    def stage(self) -> int:
        if self.zero_stage is not None:
            return self.zero_stage
        return 3 if "parameters" in self.offload else 2

    def overridden_by(self, other: "Compute", field: str) -> "Compute":
        """Returns these settings with the fields that `other` sets applied on top.

        A mapping is merged over ours, or clears ours if it is empty. Any other field replaces ours. `field` is the path
        of `other` in the manifest, for error messages.
        """
        given = {name: getattr(other, name) for name in other.model_fields_set}
        for name in ("pod_template", "deepspeed"):
            if given.get(name):
                given[name] = merge(getattr(self, name), given[name], f"{field}.{Compute.model_fields[name].alias}")
        if "job_metadata" in given:
            given["job_metadata"] = self.job_metadata.overridden_by(other.job_metadata)
        if other.resources.requests or other.resources.limits:
            requests, limits = other.resources.requests, other.resources.limits
            given["resources"] = self.resources.model_copy(
                update={"requests": self.resources.requests | requests, "limits": self.resources.limits | limits}
            )
        return self.model_copy(update=given)


class EnvVar(Settings):
    name: str = Field(min_length=1)
    """The name of the environment variable."""
    value: str | None = None
    """The value of the variable. $(NAME) stands for the value of an earlier entry."""
    value_from: dict[str, Any] | None = None
    """The source of the value, such as a secretKeyRef, written as in a pod spec."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.value is not None and self.value_from is not None:
            raise ValueError("value and valueFrom are both set; keep one")
        return self


class ObjectReference(Settings):
    name: str = Field(min_length=1)
    """The name of the Secret or ConfigMap, in the job's namespace."""
    optional: bool | None = None
    """Whether pods may start if the Secret or ConfigMap does not exist."""


class EnvFromSource(Settings):
    secret_ref: ObjectReference | None = None
    """A Secret whose keys become environment variables."""
    config_map_ref: ObjectReference | None = None
    """A ConfigMap whose keys become environment variables."""
    prefix: str | None = None
    """Text to put in front of each variable's name."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.secret_ref is None) == (self.config_map_ref is None):
            raise ValueError("set exactly one of secretRef and configMapRef")
        return self


class Checkpoint(Settings):
    every_steps: int | None = Field(None, ge=1)
    """The number of steps between checkpoints. everyMinutes applies as well."""
    every_minutes: float = Field(15, gt=0)
    """Save a checkpoint when this many minutes have passed since the last one."""
    keep: int = Field(2, ge=1)
    """The number of a phase's newest checkpoints to keep. They are deleted once the phase has succeeded."""
    keep_final: bool = False
    """Keep a checkpoint of the last step once the phase has succeeded, so that continueFrom can train further."""
    model_every_steps: int | None = Field(None, ge=1)
    """Also save the model every this many steps, as a plain Hugging Face model in models/step-N/. These are kept."""
    adapters_only: bool = False
    """In a phase with lora, modelEverySteps saves only the PEFT adapter, and not the merged model, which takes 4 bytes
    for each parameter of the base.
    """
    grace_seconds: int = Field(300, ge=1, le=86400)
    """The time that the ranks get to save a checkpoint after a stop signal, such as an eviction or Ctrl-C."""


class Storage(Settings):
    claim_name: str | None = Field(None, pattern=LABEL_PATTERN, max_length=253)
    """The PersistentVolumeClaim to mount at /workspace. Training on several nodes, or with rollout workers, needs
    ReadWriteMany. Unset: the job's name followed by -runs.
    """
    size: str | None = Field(None, pattern=r"^[1-9][0-9]{0,8}([.][0-9]{1,3})?[MGTP]i?$")
    """The size of the claim, such as 500Gi. If this is set, the operator creates the claim when it is missing. The
    operator never deletes a claim.
    """
    storage_class_name: str | None = Field(None, pattern=LABEL_PATTERN, max_length=253)
    """The StorageClass of a claim that the operator creates. Unset: the cluster's default."""
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] | None = None
    """The access mode of a claim that the operator creates. Unset: ReadWriteMany if any phase runs on several nodes or
    has rollout workers.
    """

    @model_validator(mode="after")
    def _names_or_describes_a_claim(self) -> Self:
        if self.size is None and self.claim_name is None:
            raise ValueError("set claimName to use a claim of yours, or size to have one created")
        if self.size is None and (self.storage_class_name or self.access_mode):
            raise ValueError("storageClassName and accessMode are for a claim that is created; add size")
        return self


class FileSource(Settings):
    config_map: str = Field(pattern=LABEL_PATTERN, max_length=253)
    """A ConfigMap in the job's namespace. Each of its keys becomes a file."""
    folder: str | None = Field(None, pattern=r"^[-_A-Za-z0-9][-_.A-Za-z0-9]*(/[-_A-Za-z0-9][-_.A-Za-z0-9]*)*$")
    """The relative folder to put the files in. With folder: rewards, the manifest refers to the key score.py as
    rewards/score.py. Unset: no folder, so the path is score.py.
    """
