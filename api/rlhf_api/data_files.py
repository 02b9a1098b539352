"""Which files a source's path stands for. `rlhf run` and prepare must agree on it."""

import glob
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

COMPRESSIONS = (".gz", ".bz2", ".xz")
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather")
# What `datasets` saves beside the rows.
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def format_suffix(name: str) -> str:
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix


def is_pattern(reference: str) -> bool:
    return glob.escape(reference) != reference


def data_files_among(names: Iterable[str], matched: bool) -> list[str]:
    """`names` are relative to a folder, or `matched` a glob, which may also pick files of no known kind."""
    hidden = (".", "__MACOSX", "~$")
    visible = sorted(name for name in names if not any(part.startswith(hidden) for part in name.split("/")))
    known = [name for name in visible if format_suffix(name) in DATA_SUFFIXES]
    return [name for name in known if PurePosixPath(name).name not in _METADATA] or (visible if matched else [])


def local_files(base_folder: Path, reference: str, runs_root: Path | None = None) -> dict[str, Path]:
    """By the name that messages give each. A job's own results, under `runs_root`, are never found by searching."""
    path = base_folder / reference
    if path.is_file():
        return {reference: path}
    if path.is_dir():
        root, prefix, pattern = path, reference, "**"
    else:
        parts = PurePosixPath(reference).parts
        fixed = next((index for index, part in enumerate(parts) if is_pattern(part)), len(parts))
        prefix, pattern = str(PurePosixPath(*parts[:fixed])), "/".join(parts[fixed:])
        root = base_folder / prefix
    results = runs_root.resolve() if runs_root and not root.resolve().is_relative_to(runs_root.resolve()) else None
    names = [
        name
        for name in glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 - Path.glob enters hidden folders
        if (root / name).is_file() and not (results and (root / name).resolve().is_relative_to(results))
    ]
    return {str(PurePosixPath(prefix, name)): root / name for name in data_files_among(names, not path.is_dir())}
