"""Merges one podTemplate over another, or a spec over defaults. The Python client has no strategic merge patch."""

from typing import Any

from rlhf_api.outcomes import InvalidSpec

# One volume may be mounted at several paths, so a mount's name does not identify it.
_IDENTITY = {"volumeMounts": "mountPath"}
# Items of these lists have exactly one source, such as value or valueFrom. Merging two could give an invalid item.
_REPLACED_WHOLE = ("env", "volumes", "volumeMounts")


def merge(base: Any, overlay: Any, field: str) -> Any:
    """Returns `overlay` merged over `base`: mappings by key, and lists of objects by name. Other values are replaced.

    `field` is the path to name in error messages. They never quote a value, because it might be a credential.
    """
    if isinstance(base, dict):
        if not isinstance(overlay, dict):
            raise InvalidSpec(f"{field}: must be a mapping of fields")
        given = {key: value for key, value in overlay.items() if value is not None}
        return base | {key: merge(base.get(key), value, f"{field}.{key}") for key, value in given.items()}
    if isinstance(base, list) and base and all(isinstance(item, dict) for item in base):
        if not isinstance(overlay, list) or not all(isinstance(item, dict) for item in overlay):
            raise InvalidSpec(f"{field}: must be a list of mappings")
        return _merge_objects(base, overlay, field)
    return overlay


def _merge_objects(base: list[dict[str, Any]], overlay: list[dict[str, Any]], field: str) -> list[dict[str, Any]]:
    kind = field.rpartition(".")[2]
    identity = _IDENTITY.get(kind, "name")
    merged = list(base)
    for index, item in enumerate(overlay):
        names = [other.get(identity) for other in merged]
        if item.get(identity) is None or item[identity] not in names:
            merged += [] if item in merged else [item]
        else:
            at = names.index(item[identity])
            merged[at] = item if kind in _REPLACED_WHOLE else merge(merged[at], item, f"{field}[{index}]")
    return merged
