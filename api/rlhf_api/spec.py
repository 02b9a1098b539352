"""The RLHFJob as users write it."""

from collections.abc import Collection
from typing import Any, Literal, Self, TypeGuard, get_args

from pydantic import Field, field_validator, model_validator

from rlhf_api.base import PhaseName as PhaseName
from rlhf_api.base import Settings
from rlhf_api.compute import Checkpoint, Compute, EnvFromSource, EnvVar, FileSource, Storage
from rlhf_api.data import Data
from rlhf_api.results import Evaluate, Export, Tracking
from rlhf_api.rewards import RewardSection, RewardTerm
from rlhf_api.training import Dpo, PhaseSettings, Ppo, Reward, Sft, Training

GROUP = "rlhf.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "RLHFJob"
PLURAL = "rlhfjobs"

# Pod names add a phase, an attempt, an index and a suffix, and must stay DNS labels.
NAME_PATTERN = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"
MAX_NAME_LENGTH = 42
NAME_RULE = (
    f"must be at most {MAX_NAME_LENGTH} lower-case letters, digits and hyphens, "
    "start with a letter and not end with a hyphen"
)

TrainingPhase = Literal["sft", "dpo", "reward", "ppo"]
TRAINING_PHASES: tuple[TrainingPhase, ...] = get_args(TrainingPhase)
# Those that spec.phases can list. They run on the ranks that compute describes.
GangPhase = Literal["sft", "dpo", "reward", "ppo", "evaluate"]
GANG_PHASES: tuple[GangPhase, ...] = get_args(GangPhase)
ALL_PHASES: tuple[PhaseName, ...] = get_args(PhaseName)
DEFAULT_PHASES: list[GangPhase] = ["sft", "reward", "ppo"]

STORAGE_REQUIRED = (
    "spec.storage: is required on a cluster; add `storage: {claimName: NAME}` or `storage: {size: 100Gi}`"
)


def runs_as_gang(phase: str) -> TypeGuard[GangPhase]:
    """The others, prepare and export, run in one pod without GPUs."""
    return phase in GANG_PHASES


def final_phase_of(phases: Collection[str]) -> TrainingPhase | None:
    """Returns the phase whose model is the result of a job with these phases, or None if none of them trains.

    That is the last phase that trains the policy. The reward model is the result only if no phase trains a policy.
    """
    by_precedence: tuple[TrainingPhase, ...] = ("ppo", "dpo", "sft", "reward")
    return next((phase for phase in by_precedence if phase in phases), None)


class Spec(Settings):
    model: str = Field(min_length=1, max_length=4096)
    """The model to align: a Hugging Face hub id, id@revision, or a folder."""
    trust_remote_code: bool = False
    """Run the Python files that come with a model. Pin such a model with id@revision."""
    phases: list[GangPhase] = Field(DEFAULT_PHASES, min_length=1, max_length=5)
    """Always run in the order sft, dpo, reward, ppo, evaluate. Unset, evaluate follows if any prompt is held out."""
    seed: int = Field(1234, ge=0, le=2**32 - 1)
    """Decides the data split, the order of rows, new weights and every sampled token."""
    revision: str = ""
    """Any new value reads the inputs again and retries a failed job, unless it diverged."""
    reuse_from: str | None = Field(None, pattern=NAME_PATTERN, max_length=MAX_NAME_LENGTH)
    """Another job on the same volume. Its phases whose keys match are taken, and waited for if need be."""
    files: list[FileSource] = Field([], max_length=32)
    """On a cluster: small files from ConfigMaps. A relative path to data or code looks here before the volume."""
    data: Data
    """What to learn from."""
    prepare: PhaseSettings = PhaseSettings()
    """The phase that fetches, checks and tokenises the inputs, in one pod without GPUs."""
    sft: Sft = Sft()
    """Supervised fine-tuning."""
    dpo: Dpo = Dpo()
    """Direct preference optimisation on pairs."""
    reward: Reward = Reward()
    """Training of the reward model on pairs."""
    ppo: Ppo = Ppo()
    """Reinforcement learning against the rewards: PPO, GRPO or RLOO."""
    evaluate: Evaluate = Evaluate()
    """The comparison of the final model with the one that its last phase started from."""

    compute: Compute = Compute()
    """Where and how the phases run."""
    image: str | None = Field(None, min_length=1)
    """The trainer image. Unset: the chart's trainer image when the job started."""
    service_account_name: str | None = Field(None, min_length=1)
    """The ServiceAccount of every pod."""
    env: list[EnvVar] = []
    """Environment variables of every pod, as in a pod spec."""
    env_from: list[EnvFromSource] = []
    """Secrets and ConfigMaps that become environment variables of every pod, as in a pod spec."""
    storage: Storage | None = None
    """The volume that holds inputs and results. Required on a cluster."""
    checkpoint: Checkpoint = Checkpoint()
    """When a phase saves what it needs to resume."""
    tracking: Tracking = Tracking()
    """Where metrics go, besides the run folder and Prometheus."""
    export: Export = Export()
    """Where the final model is copied, in one pod without GPUs."""
    suspend: bool = False
    """On a cluster: checkpoint, free the nodes, and wait until this is false again."""
    max_restarts: int = Field(3, ge=0)
    """How many crashes in a row with no new checkpoint a phase is restarted after. Evictions are free."""
    start_timeout_seconds: int = Field(1800, ge=1, le=2**31 - 1)
    """On a cluster: how long a phase's pods may take to start, not counting time in a queue, before the job fails."""
    stall_timeout_seconds: int = Field(1800, ge=1, le=30 * 86400)
    """How long a running gang may show no sign of progress before it ends as Hung."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=2**31 - 1)
    """On a cluster: remove a finished job's Jobs and pods after this long. The RLHFJob and its results stay."""

    @model_validator(mode="before")
    @classmethod
    def _evaluate_is_certain_once_it_has_settings(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("evaluate") and given.get("phases") is None and not given.get("dpo"):
            return given | {"phases": [*DEFAULT_PHASES, "evaluate"]}
        return given

    @field_validator("phases")
    @classmethod
    def _in_running_order(cls, phases: list[GangPhase]) -> list[GangPhase]:
        return [phase for phase in GANG_PHASES if phase in phases]

    @model_validator(mode="after")
    def _prepare_and_export_are_one_plain_pod(self) -> Self:
        for phase, settings in {"prepare": self.prepare, "export": self.export}.items():
            for name in sorted(settings.compute.model_fields_set - {"node_pool", "resources", "queue", "pod_template"}):
                raise ValueError(
                    f"{phase}.compute.{Compute.model_fields[name].alias} cannot be set: {phase} runs in one pod "
                    "without GPUs, and takes only nodePool, resources, queue and podTemplate"
                )
        return self

    @property
    def trained(self) -> list[TrainingPhase]:
        return [phase for phase in TRAINING_PHASES if phase in self.phases]

    @property
    def policy_phases(self) -> list[TrainingPhase]:
        """Each of these starts from the model of the one before it."""
        return [phase for phase in self.trained if phase != "reward"]

    @property
    def final_phase(self) -> TrainingPhase:
        """The phase whose model is the job's result."""
        final = final_phase_of(self.phases)
        assert final is not None, "find_conflicts refuses a spec that trains nothing"
        return final

    @property
    def judges_section(self) -> RewardSection:
        return "evaluate" if self.evaluate.rewards else "ppo"

    @property
    def reward_sections(self) -> list[RewardSection]:
        """Those whose rewards a listed phase calls."""
        sections: list[RewardSection] = ["ppo"] if "ppo" in self.phases else []
        return list(dict.fromkeys([*sections, self.judges_section])) if "evaluate" in self.phases else sections

    def rewards(self, section: RewardSection) -> list[RewardTerm]:
        return self.ppo.rewards if section == "ppo" else self.evaluate.rewards or []

    def starts_from(self, phase: TrainingPhase) -> TrainingPhase | None:
        """The phase whose policy this one goes on from. None: it starts from an input."""
        policies = self.policy_phases
        return policies[policies.index(phase) - 1] if phase in policies[1:] else None

    def training(self, phase: TrainingPhase) -> Training:
        settings: Training = getattr(self, phase)
        return settings

    def compute_section(self, phase: PhaseName) -> PhaseName:
        """Whose compute a phase runs with. An evaluate that is not listed needs what its model was trained on."""
        return "ppo" if phase == "evaluate" and phase not in self.phases else phase

    def own_compute(self, phase: PhaseName) -> Compute:
        settings: PhaseSettings = getattr(self, self.compute_section(phase))
        return settings.compute

    def compute_for(self, phase: PhaseName) -> Compute:
        # The pool and resources are sized for training, and prepare and export must not wait for a GPU node.
        plain = Compute().model_copy(update={"pod_template": self.compute.pod_template})
        inherited = self.compute if runs_as_gang(phase) else plain
        return inherited.overridden_by(self.own_compute(phase), f"spec.{self.compute_section(phase)}.compute")

    def as_written(self) -> dict[str, Any]:
        """Only what the user set: a phase's compute overrides exactly the fields that it names."""
        return self.model_dump(mode="json", exclude_unset=True)


class Job(Settings):
    """A checked manifest."""

    name: str
    namespace: str | None = None
    labels: dict[str, str] = {}
    spec: Spec
