"""Copies a data source's files from a local disk, a bucket or the Hugging Face hub into the run folder."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import fsspec

from rlhf_api.data_files import DATA_SUFFIXES, data_files_among, is_pattern, local_files
from rlhf_api.outcomes import InvalidData, PhaseError, Unreachable
from rlhf_api.redaction import without_credentials
from rlhf_trainer.storage.disk import is_disk_error

MAX_FILES = 10_000
LISTING = "files.json"
SCHEMES = ("s3", "gs", "hf")

_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing)?(?![a-z])")


def stored_files(folder: Path, reference: str) -> dict[str, Path]:
    """Returns the path of each stored copy, by the name of the original file.

    A stored source has one of two forms: files.json, which lists the names of 0.data, 1.data and so on, or a single
    rows.jsonl.
    """
    if not (folder / LISTING).exists():
        return {reference: folder / "rows.jsonl"}
    return {name: folder / f"{place}.data" for place, name in enumerate(json.loads((folder / LISTING).read_bytes()))}


def fetch_local(label: str, reference: str, base_folder: Path, runs_root: Path, hint: str, folder: Path) -> None:
    path = base_folder / reference
    try:
        if not (files := local_files(base_folder, reference, runs_root)):
            problem = _nothing_in(path.is_dir(), reference)
            raise InvalidData(f"{label} cannot be read: {path} {problem}{hint}. Relative paths start at {base_folder}.")
        copiers = {name: partial(shutil.copyfile, file) for name, file in files.items()}
        _store(label, reference, path.is_dir(), copiers, folder)
    except (PermissionError, ValueError) as error:
        raise InvalidData(f"{label} cannot be read: {getattr(error, 'strerror', error)}.") from None


def fetch_remote(label: str, reference: str, folder: Path) -> None:
    scheme, _, place = reference.partition("://")
    if scheme not in SCHEMES:
        raise InvalidData(f"{label} cannot be read: an address must start with s3://, gs:// or hf://.")
    try:
        system, path = fsspec.url_to_fs(reference, skip_instance_cache=True)
        is_folder = not is_pattern(place) and system.info(path)["type"] == "directory"
        if is_folder or is_pattern(place):
            found = system.find(path) if is_folder else system.glob(path, detail=True)
            files = [name for name in found if is_folder or found[name]["type"] == "file"]
            names = data_files_among(files, matched=not is_folder)
        else:
            names = [path]
        if not names:
            raise InvalidData(f"{label} {_nothing_in(is_folder, place)}.")
        copiers = {without_credentials(f"{scheme}://{name}"): partial(system.get_file, name) for name in names}
        _store(label, reference, is_folder, copiers, folder)
    except (PhaseError, MemoryError):
        raise
    except Exception as error:  # each service's client has errors of its own
        if is_disk_error(error):
            raise
        raise remote_failure(error, f"{label} cannot be read", InvalidData) from None


def remote_failure(error: Exception, what: str, lasting: type[PhaseError]) -> PhaseError:
    """Returns a `lasting` error for a wrong path or credentials, and otherwise Unreachable, which is retried."""
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300].rstrip('.')}"
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    refused = isinstance(error, FileNotFoundError | PermissionError | ValueError) or status in (400, 401, 403, 404)
    if refused or "Credentials" in type(error).__name__:
        return lasting(
            f"{what} ({cause}). Check the path, and the credentials in spec.env or spec.envFrom. "
            "On a cluster, a new spec.revision then tries again."
        )
    return Unreachable(f"{what} ({cause}). Check that the service is up and can be reached.")


def _nothing_in(is_folder: bool, reference: str) -> str:
    if is_folder:
        return f"holds no file that ends in {', '.join(DATA_SUFFIXES)}"
    return "matches no file" if is_pattern(reference) else "does not exist"


def _store(
    label: str, reference: str, is_folder: bool, copiers: Mapping[str, Callable[[str], object]], folder: Path
) -> None:
    if len(copiers) > MAX_FILES:
        raise InvalidData(
            f"{label} has {len(copiers):,} files, and a source may have {MAX_FILES:,}. Merge some of them."
        )
    if is_folder:
        _refuse_mixed_splits(label, reference, list(copiers))
    for place, copy in enumerate(copiers.values()):
        copy(str(folder / f"{place}.data"))
    (folder / LISTING).write_text(json.dumps(list(copiers)))


def _refuse_mixed_splits(label: str, reference: str, names: list[str]) -> None:
    """Refuses a folder with a train split beside another split, because the job would train on the test rows too."""
    depth = len(Path(reference).parts)
    by_split = {}
    for name in reversed(names):
        if marks := _SPLIT.findall("/".join(Path(name).parts[depth:]).lower()):
            by_split[marks[-1]] = name
    if "train" in by_split and len(by_split) > 1:
        other = next(name for split, name in by_split.items() if split != "train")
        raise InvalidData(
            f"{label} holds several splits, such as {by_split['train']} and {other}. Name the files to train on with "
            "a glob or their own folder, and give the others a source with `use: [eval]`."
        )
