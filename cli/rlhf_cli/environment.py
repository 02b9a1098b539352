"""Applies spec.env on the local machine, as the kubelet would in a pod."""

import re

from rlhf_api.outcomes import InvalidSpec
from rlhf_api.spec import Spec

_ESCAPE_OR_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


def job_variables(spec: Spec) -> dict[str, str]:
    """Returns the variables of spec.env. As in a pod, $(NAME) is an earlier entry's value and $$ is a dollar sign."""
    variables: dict[str, str] = {}
    for index, variable in enumerate(spec.env):
        value = variable.value or ""
        if "=" in variable.name or "\0" in variable.name + value:
            raise InvalidSpec(f"spec.env[{index}]: a name cannot hold =, and neither name nor value a null character")
        if variable.value_from is None:
            variables[variable.name] = _ESCAPE_OR_REFERENCE.sub(
                lambda match: "$" if match[0] == "$$" else variables.get(match[1], match[0]), value
            )
    return variables


def cluster_only_notes(spec: Spec) -> list[str]:
    """Returns a note for each setting that needs a cluster, and whose absence might surprise the user."""
    notes = [
        f"Note: spec.env[{index}].valueFrom needs a cluster. Here, {variable.name} comes from your shell."
        for index, variable in enumerate(spec.env)
        if variable.value_from is not None
    ]
    if spec.env_from:
        notes.append("Note: spec.envFrom needs a cluster. Here, export its variables in your shell.")
    if spec.suspend:
        notes.append("Note: spec.suspend is true, but holds a job back only on a cluster. Here, Ctrl-C pauses it.")
    return notes
