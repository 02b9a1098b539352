"""Packs the wheels that a GPU machine with no network lacks into .gpu/bundle-1, .gpu/bundle-2 and so on."""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from email.parser import BytesParser
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from gpu_checks.bundles import FOLDER, MIB, ROOT, Refused, write_bundles
from gpu_checks.needs import applying_on_linux, default_wheels, name_of, project_requirements

# PyPI has only source archives of these, so their wheels are built here.
SOURCE_ONLY = {"deepspeed"}
# pip matches a platform tag exactly, so every glibc up to that of Ubuntu 22.04 is named.
PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]
# Room for contents.json, and for edits to the working tree after packing.
SPARE_BYTES = MIB

# Takes requirements, and returns a wheel for each, by package name.
Fetch = Callable[[list[Requirement]], dict[str, Path]]


def read_installed(file: Path) -> dict[str, str | None]:
    """Reads `pip freeze` output, or one name a line. Returns each package's version, or None where none is given."""
    installed: dict[str, str | None] = {}
    for number, text in enumerate(file.read_text().splitlines(), 1):
        line = text.strip()
        if not line or line.startswith(("#", "-")):
            continue
        if not (match := re.fullmatch(r"([\w.-]+)(?:==(\S+)| @ \S+)?", line)):
            raise Refused(f"{file}, line {number}: expected NAME or NAME==VERSION, as `pip freeze` prints: {line[:80]}")
        installed[canonicalize_name(match[1])] = match[2]
    return installed


def fetch_missing(
    wanted: list[Requirement], pins: list[Requirement], installed: dict[str, str | None], python: str, fetch: Fetch
) -> list[Path]:
    """Fetches the packages in `wanted` that the machine lacks or has in a wrong version, and then their dependencies.

    A package that is installed in an unknown version is trusted, unless `pins` has it. Pinned versions are preferred.
    """
    pinned = {name_of(pin): next(iter(pin.specifier)).version for pin in pins}
    allowed: dict[str, SpecifierSet] = {}
    wheels: dict[str, Path] = {}

    def is_met(name: str) -> bool:
        version = parse_wheel_filename(wheels[name].name)[1] if name in wheels else installed.get(name)
        if version is None:
            return name in installed and name not in pinned
        return allowed[name].contains(version, prereleases=True)

    def request(name: str) -> Requirement:
        fits = name in pinned and allowed[name].contains(pinned[name])
        return Requirement(f"{name}=={pinned[name]}" if fits else f"{name}{allowed[name]}")

    while wanted:
        for requirement in wanted:
            name = name_of(requirement)
            allowed[name] = allowed.get(name, SpecifierSet()) & requirement.specifier
        unmet = [name for name in allowed if not is_met(name)]
        if "torch" in unmet:
            raise Refused(f"--installed lists no torch{allowed['torch']}, and torch is too large to pack.")
        fetched = fetch([request(name) for name in unmet]) if unmet else {}
        wheels |= fetched
        extras = {name_of(requirement): requirement.extras for requirement in wanted}
        wanted = [
            dependency
            for name, wheel in fetched.items()
            for dependency in applying_on_linux(_requires_dist(wheel), python, extras.get(name, ()))
        ]
    return list(wheels.values())


def _requires_dist(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        metadata = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        return BytesParser().parsebytes(archive.read(metadata)).get_all("Requires-Dist", [])


def fetch_with_pip(parent: Path, python: str, requirements: list[Requirement]) -> dict[str, Path]:
    """Downloads or builds a wheel of each requirement for x86-64 Linux, into a new folder under `parent`."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    to_build = [str(requirement) for requirement in requirements if name_of(requirement) in SOURCE_ONLY]
    to_download = [str(requirement) for requirement in requirements if name_of(requirement) not in SOURCE_ONLY]
    if to_build:
        _pip("wheel", to_build, [f"--wheel-dir={folder}"])
        if compiled := [wheel.name for wheel in folder.iterdir() if not wheel.name.endswith("-none-any.whl")]:
            raise Refused(f"{compiled[0]} was compiled for this machine. Unset the DS_BUILD_* variables.")
    if to_download:
        target = [f"--python-version={python}", "--implementation=cp", *(f"--platform={tag}" for tag in PLATFORMS)]
        _pip("download", to_download, [f"--dest={folder}", "--only-binary=:all:", *target])
    return {parse_wheel_filename(wheel.name)[0]: wheel for wheel in folder.iterdir()}


def _pip(action: str, requirements: list[str], options: list[str]) -> None:
    print(f"pip {action}: {' '.join(requirements)}", flush=True)
    if subprocess.run(
        [sys.executable, "-m", "pip", action, "--quiet", "--no-deps", *options, *requirements]
    ).returncode:
        raise Refused(f"`pip {action}` failed; its message is above. The bundles are as they were.")


def working_tree_bytes() -> int:
    """Returns the size of the files that git tracks or would track, which are copied along with each bundle."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listing = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if listing.returncode:
        raise Refused(f"{ROOT} must be a git checkout, so that the working tree can be measured.")
    return sum(file.stat().st_size for name in listing.stdout.split("\0") if (file := ROOT / name).is_file())


def pack(installed_file: Path | None, python: str, limit_mib: float) -> None:
    if not re.fullmatch(r"3\.\d+", python):
        raise Refused(f"--python-version must look like 3.12, not {python}.")
    installed = read_installed(installed_file) if installed_file else None
    tree, pins = working_tree_bytes(), default_wheels()
    room = int(limit_mib * MIB) - tree - SPARE_BYTES
    if room <= 0:
        raise Refused(f"The working tree is {tree / MIB:.1f} MiB, which leaves no room in --limit-mib {limit_mib:g}.")
    with tempfile.TemporaryDirectory(prefix="rlhf-pack-") as downloads:
        fetch = partial(fetch_with_pip, Path(downloads), python)
        if installed is None:
            wheels = list(fetch(pins).values())
        else:
            trl = [pin for pin in pins if name_of(pin) == "trl"]
            wheels = fetch_missing([*project_requirements(), *trl], pins, installed, python, fetch)
        bundles = write_bundles(wheels, room, python, FOLDER)
    for bundle in bundles:
        sizes = [wheel.stat().st_size for wheel in bundle.glob("*.whl")]
        print(
            f"{bundle.relative_to(ROOT)}: {len(sizes)} wheels, {sum(sizes) / MIB:.1f} MiB, "
            f"or {(sum(sizes) + tree) / MIB:.1f} MiB with the working tree"
        )
    if not bundles:
        print("The machine lacks nothing, so there are no bundles.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/gpu pack", description=__doc__)
    parser.add_argument(
        "--installed",
        type=Path,
        metavar="FILE",
        help="the GPU machine's `pip freeze`, or one package name a line (default: pack gpu_checks/requirements.txt)",
    )
    parser.add_argument("--python-version", default="3.12", help="the GPU machine's Python (default: %(default)s)")
    parser.add_argument(
        "--limit-mib", type=float, default=64, help="the most for one bundle plus the working tree (default: 64)"
    )
    arguments = parser.parse_args()
    try:
        pack(arguments.installed, arguments.python_version, arguments.limit_mib)
    except (Refused, OSError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
