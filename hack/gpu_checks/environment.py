"""Records the machine's GPU and package versions in FOLDER/figures.json, and fails if a needed package does not fit."""

import json
import os
import platform
import shutil
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from gpu_checks.needs import applying_on_linux, default_wheels, name_of, project_requirements


def check_packages() -> tuple[dict[str, str], list[str]]:
    """Returns the version of each needed package, and a sentence for each that is missing or in a wrong version.

    Packed wheels are installed without their dependencies, so those dependencies are checked here too.
    """
    python = ".".join(platform.python_version_tuple()[:2])
    needs = [("the checks", requirement) for requirement in project_requirements()]
    versions, problems = {}, []
    for name in map(name_of, default_wheels()):
        if version := _version(name):
            versions[name] = version
            needs += [(name, requirement) for requirement in applying_on_linux(metadata.requires(name) or [], python)]
    for needed_by, requirement in needs:
        name = name_of(requirement)
        if version := _version(name):
            versions[name] = version
        if not (version and requirement.specifier.contains(version, prereleases=True)):
            problems.append(f"{name}{requirement.specifier} is needed by {needed_by}, but found {version or 'none'}.")
    return dict(sorted(versions.items())), problems


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def describe_gpus() -> dict[str, Any]:
    import torch

    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    gpus = [
        {"name": card.name, "mib": card.total_memory // 2**20, "sm": f"{card.major}.{card.minor}"} for card in cards
    ]
    return {"cuda": torch.version.cuda, "nccl_available": torch.distributed.is_nccl_available(), "gpus": gpus}


def main() -> None:
    folder = Path(sys.argv[1])
    versions, problems = check_packages()
    figures = {
        "python": platform.python_version(),
        "cores": len(os.sched_getaffinity(0)),
        "free_disk_gib": shutil.disk_usage(folder).free // 2**30,
        "packages": versions,
        "problems": problems,
    }
    # Written twice, because importing torch may itself be what fails.
    (folder / "figures.json").write_text(json.dumps(figures))
    figures |= describe_gpus()
    (folder / "figures.json").write_text(json.dumps(figures))
    print(f"Python {figures['python']}, torch {versions['torch']}, GPUs: {figures['gpus']}")
    if problems:
        sys.exit("\n".join([*problems, "Save this machine's `pip freeze`, and pack with `hack/gpu pack --installed`."]))


if __name__ == "__main__":
    main()
