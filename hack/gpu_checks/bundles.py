"""Where the packed wheels are kept, and how the GPU machine installs them. This module uses only the standard library.

A bundle is a folder of wheels, such as .gpu/bundle-1, that is small enough to copy together with the working tree.
Every bundle holds the same contents.json, which lists the wheels of all bundles, so a missing bundle can be named.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".gpu"
CONTENTS = "contents.json"
MIB = 2**20


class Refused(Exception):
    """The command cannot go on. The message says why, and what to change."""


def assign_to_bundles(sizes: dict[str, int], room: int) -> list[list[str]]:
    """Groups wheels, given as file name and size, into bundles of at most `room` bytes (first-fit decreasing)."""
    bundles: list[list[str]] = []
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        if sizes[name] > room:
            raise Refused(
                f"{name} is {sizes[name] / MIB:.1f} MiB, but only {max(room, 0) / MIB:.1f} MiB fit beside the working "
                "tree. Install that package on the GPU machine some other way, or raise --limit-mib."
            )
        with_room = [bundle for bundle in bundles if sum(sizes[other] for other in bundle) + sizes[name] <= room]
        if with_room:
            with_room[0].append(name)
        else:
            bundles.append([name])
    return bundles


def write_bundles(wheels: list[Path], room: int, python_version: str, folder: Path) -> list[Path]:
    """Replaces the bundles in `folder` and returns the new ones. If a wheel is too large, the old bundles stay."""
    by_name = {wheel.name: wheel for wheel in wheels}
    groups = assign_to_bundles({name: wheel.stat().st_size for name, wheel in by_name.items()}, room)
    bundles = {f"bundle-{number}": sorted(names) for number, names in enumerate(groups, 1)}
    for old in folder.glob("bundle-*"):
        shutil.rmtree(old)
    for bundle, names in bundles.items():
        (folder / bundle).mkdir(parents=True)
        for name in names:
            shutil.copyfile(by_name[name], folder / bundle / name)
        (folder / bundle / CONTENTS).write_text(json.dumps({"python": python_version, "bundles": bundles}, indent=1))
    return [folder / bundle for bundle in bundles]


def install_bundles(folder: Path) -> Path | None:
    """Installs the wheels into `folder`/site, which it returns. The machine's own packages are left as they are.

    Returns None if there are no bundles for this version of Python, as on the machine that packed them.
    """
    listings = sorted(folder.glob(f"bundle-*/{CONTENTS}"))
    if not listings:
        return None
    listing = listings[0].read_text()
    contents, python_version = json.loads(listing), f"{sys.version_info.major}.{sys.version_info.minor}"
    if contents["python"] != python_version:
        print(f"Not using the wheels in {folder}: they are for Python {contents['python']}, not {python_version}.")
        return None
    site, stamp = folder / "site", folder / "site" / CONTENTS
    if stamp.exists() and stamp.read_text() == listing:
        return site
    wheels = [folder / bundle / name for bundle, names in contents["bundles"].items() for name in names]
    if missing := [wheel for wheel in wheels if not wheel.exists()]:
        bundles = ", ".join(sorted({wheel.parent.name for wheel in missing}))
        raise Refused(f"{missing[0].name} is missing. Copy {bundles} into {folder} too, and run this command again.")
    shutil.rmtree(site, ignore_errors=True)
    print(f"Installing {len(wheels)} wheels into {site}.", flush=True)
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--root-user-action=ignore"]
    if subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", site, *wheels]).returncode:
        raise Refused(f"pip could not install the wheels in {folder}; its message is above.")
    stamp.write_text(listing)
    return site
