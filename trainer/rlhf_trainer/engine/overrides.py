"""Checks compute.deepspeed with DeepSpeed's own parser, and refuses the misspelt keys that it would ignore."""

from typing import Any

from pydantic import ValidationError

from rlhf_api.conflicts import compute_field
from rlhf_api.outcomes import InvalidSpec
from rlhf_api.spec import GangPhase, Spec


class _Watched(dict[str, Any]):
    """A config that records which keys DeepSpeed reads, so that a key it ignores can be refused."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def check_overrides(spec: Spec, phase: GangPhase) -> None:
    compute, field = spec.compute_for(phase), compute_field(spec, phase, "deepspeed")
    if not compute.deepspeed:
        return
    from deepspeed.runtime.config import DeepSpeedConfig  # slow to import, and prepare needs it only here

    zero = {**compute.deepspeed.get("zero_optimization", {}), "stage": compute.stage}
    config = _Watched({"train_micro_batch_size_per_gpu": 1, **compute.deepspeed, "zero_optimization": zero})
    try:
        DeepSpeedConfig(config)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidSpec(f"{field}: DeepSpeed refuses {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except Exception as error:  # its older settings are checked by assertions, or by being used
        raise InvalidSpec(f"{field}: DeepSpeed refuses it: {error}") from None
    if unread := compute.deepspeed.keys() - config.read:
        raise InvalidSpec(f"{field}: DeepSpeed has no setting called {min(unread)}. Correct or remove it.")
