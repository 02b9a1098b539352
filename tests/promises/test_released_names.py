"""Whatever was written against a release keeps working. hack/freeze_release.py wrote the lists; never edit them."""

import importlib
import json
from pathlib import Path

import pytest

import surface

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


@pytest.fixture(params=RELEASES, ids=lambda file: file.stem)
def released(request):
    return json.loads(request.param.read_bytes())


def broken_calls(old, new, renamed=None):
    """Why a call that fits the `old` parameters may not fit the `new`. `renamed` maps old keywords to new ones."""

    def split(listed):
        stars = next((index for index, name in enumerate(listed) if name.startswith("*")), len(listed))
        named = {name.rstrip("="): name.endswith("=") for name in listed if not name.startswith("*")}
        return [name.rstrip("=") for name in listed[:stars]], named

    old = [(renamed or {}).get(name.rstrip("="), name.rstrip("=")) + "=" * name.endswith("=") for name in old]
    (old_order, old_named), (new_order, new_named) = split(old), split(new)
    problems = [f"{name} is gone" for name in old_named if name not in new_named]
    problems += [f"{name} is now required" for name, has in new_named.items() if not has and old_named.get(name, True)]
    problems += [f"{name} is gone" for name in old if name.startswith("*") and name != "*" and name not in new]
    return problems + (["the order has changed"] if new_order[: len(old_order)] != old_order else [])


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ("a, b=, **more", False),
        ("a=, b=, c=, **more", False),
        ("a, b=, *, c=, **more", False),
        ("a, b, **more", True),
        ("a, **more", True),
        ("a, c=, b=, **more", True),
        ("a, *, b=, **more", True),
        ("a, b=, *, c, **more", True),
        ("a, b=", True),
    ],
)
def test_which_changes_of_parameters_break_a_call(new, breaks):
    assert bool(broken_calls(["a", "b=", "**more"], new.split(", "))) == breaks


def test_every_public_python_name_takes_the_same_calls(released):
    problems = {}
    for path, listed in released["python"].items():
        module, _, name = path.partition(":")
        *outer, name = name.split(".")
        owner = importlib.import_module(module)
        owner = getattr(owner, outer[0], None) if outer else owner
        if not surface.has_member(owner, name):
            problems[path] = "is gone"
        elif listed is not None:
            value = getattr(owner, name)
            renamed = getattr(value.__init__ if isinstance(value, type) else value, "renamed_keywords", None)
            problems[path] = broken_calls(listed.split(", ") if listed else [], surface.parameters(value), renamed)
    assert {path: problem for path, problem in problems.items() if problem} == {}


def test_every_command_takes_the_same_arguments_and_flags(released):
    today = surface.command_line()
    for name, old in released["commands"].items():
        new = today[name]
        assert old["options"].keys() <= new["options"].keys(), name
        assert all(old["options"].get(flag) for flag, required in new["options"].items() if required), name
        assert len(new["arguments"]) >= len(old["arguments"]), name
        assert sum(new["arguments"]) <= sum(old["arguments"]), name


def test_every_helm_value_is_still_there(released):
    assert set(released["helm_values"]) - set(surface.helm_values()) == set()


def test_every_metric_keeps_its_name(released, tmp_path):
    assert set(released["operator_series"]) - set(surface.operator_series()) == set()
    assert set(released["trainer_metrics"]) - set(surface.trainer_metrics(tmp_path)) == set()
