"""The packages that the checks need."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpu_checks.bundles import ROOT

# The checks read and write only local files, and these two bring in dozens of cloud packages.
UNUSED = {"gcsfs", "s3fs"}
TEST_TOOLS = ["hypothesis", "matplotlib", "psutil", "pytest", "pytest-timeout"]


def name_of(requirement: Requirement) -> str:
    """Returns the normalised name of the package, such as ruamel-yaml for ruamel.yaml."""
    return canonicalize_name(requirement.name)


def project_requirements() -> list[Requirement]:
    """Returns what pyproject.toml asks for the CLI and the trainer, and the tools that run the checks."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *project["optional-dependencies"]["trainer"], *TEST_TOOLS]
    return [requirement for requirement in map(Requirement, lines) if name_of(requirement) not in UNUSED]


def default_wheels() -> list[Requirement]:
    """Returns the pinned packages in requirements.txt."""
    lines = Path(__file__).with_name("requirements.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if line and not line.startswith("#")]


def applying_on_linux(lines: Iterable[str], python_version: str, extras: Iterable[str] = ()) -> list[Requirement]:
    """Returns those of a package's Requires-Dist lines whose markers hold on x86-64 Linux with that Python."""
    machine = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "os_name": "posix"}
    machine |= {"python_version": python_version, "python_full_version": f"{python_version}.0"}
    return [
        requirement
        for requirement in map(Requirement, lines)
        if not requirement.marker
        or any(requirement.marker.evaluate(machine | {"extra": extra}) for extra in ("", *extras))
    ]
