"""The chart's jobDefaults: how a cluster's jobs run unless they say otherwise, and never what they learn."""

from collections.abc import Mapping
from typing import Any

from rlhf_api.manifest import parse_spec
from rlhf_api.merge import merge
from rlhf_api.outcomes import InvalidSpec
from rlhf_api.redaction import is_credential
from rlhf_operator.names import QUEUE_LABEL

# None of these is in a key, so a manifest trains the same model on every cluster and on a laptop.
FIELDS = (
    "compute",
    "prepare",
    "export",
    "serviceAccountName",
    "env",
    "envFrom",
    "checkpoint",
    "maxRestarts",
    "startTimeoutSeconds",
    "stallTimeoutSeconds",
    "ttlSecondsAfterFinished",
)
_SMALLEST_SPEC = {"model": "any", "data": {"sources": [{"path": "any"}]}}


def check_defaults(defaults: dict[str, Any]) -> dict[str, Any]:
    """Returns them without nulls."""
    for name in sorted(set(defaults) - set(FIELDS)):
        raise ValueError(f"jobDefaults.{name} cannot be set. The fields here are {', '.join(FIELDS)}")
    try:
        spec = parse_spec(_SMALLEST_SPEC | defaults)
    except InvalidSpec as error:
        raise ValueError(str(error).replace("spec.", "jobDefaults.")) from None
    if spec.export.path:
        raise ValueError("jobDefaults.export.path cannot be set. The only field of export here is compute")
    for name, value in literal_variables(defaults).items():
        if is_credential(name, value):
            raise ValueError(f"jobDefaults are copied into each job's status, so take {name} from a Secret")
    return {name: value for name, value in spec.as_written().items() if name in FIELDS}


def with_defaults(stored: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A copy: the stored spec is never changed."""
    if (stored["metadata"].get("labels") or {}).get(QUEUE_LABEL):
        defaults = _without_queues(defaults)
    spec = stored.get("spec", {})
    if "export" not in spec:  # its trainer may be one that does not know the field
        defaults = {name: value for name, value in defaults.items() if name != "export"}
    return {**stored, "spec": merge(defaults, spec, "spec")}


def _without_queues(section: Mapping[str, Any]) -> dict[str, Any]:
    """compute.queue wins over a job's queue label, but a default must not."""
    inner = {name: _without_queues(section[name]) for name in ("prepare", "export", "compute") if name in section}
    return {name: value for name, value in {**section, **inner}.items() if name != "queue"}


def literal_variables(fields: Any) -> dict[str, str]:
    """Every variable that is written out with its value, in env or in a podTemplate, even in an invalid spec."""
    found, pending = {}, [fields]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if isinstance(value.get("name"), str) and isinstance(value.get("value"), str):
                found[value["name"]] = value["value"]
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return found
