"""The rule that keeps jobs from waiting for each other for ever. The operator and `rlhf run` both apply it."""

from collections.abc import Sequence


def goes_first(name: str, named: Sequence[str | None]) -> bool:
    """Returns whether the job `name` must train without waiting, in order to break a cycle of spec.reuseFrom.

    `named` is this job's reuseFrom, then that job's reuseFrom, and so on. In a cycle such as a -> b -> a, the job
    whose name sorts first trains, and the others wait for it.
    """
    return name in named and all(name < other for other in named[: named.index(name)] if other)
