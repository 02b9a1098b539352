"""One checkpoint's files (format 1): writing, verifying and reading them."""

import errno
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from rlhf_api.outcomes import InvalidSpec
from rlhf_trainer.checkpoints.state import Stateful
from rlhf_trainer.runtime.ranks import Ranks
from rlhf_trainer.storage.fence import sync

FORMAT = 1
MARKER = "checkpoint.json"
STATE = "state.json"


def write_checkpoint(folder: Path, states: Mapping[str, Stateful], ranks: Ranks) -> None:
    """Each rank writes what it holds. The marker comes last, once all have synced."""
    tensors = {
        f"{owner}/{piece.name}@{piece.start}": piece.values.cpu()
        for owner, state in states.items()
        for piece in state.pieces()
        if piece.saved and len(piece.values)
    }
    written = [folder / f"rank-{ranks.rank}.safetensors"]
    save_file(tensors, written[0])
    if ranks.is_leader:
        written.append(folder / STATE)
        written[1].write_text(json.dumps({owner: state.state_dict() for owner, state in states.items()}))
    for file in written:
        sync(file)
    shares = ranks.gather({file.name: _digest(file) for file in written})
    if ranks.is_leader:
        files = {name: digest for share in shares for name, digest in share.items()}
        (folder / MARKER).write_text(json.dumps({"format": FORMAT, "sha256": files}, indent=2))


def find_damage(folder: Path, ranks: Ranks) -> str | None:
    """Why the checkpoint cannot be trusted, the same on every rank. The ranks share the reading."""
    damage = None
    try:
        marker = json.loads((folder / MARKER).read_bytes())
        if marker["format"] > FORMAT:
            raise InvalidSpec(f"{folder} has format {marker['format']}, from a newer release. Resume with that one.")
        for name, digest in sorted(marker["sha256"].items())[ranks.rank :: ranks.size]:
            if _digest(folder / name) != digest:
                damage = f"{name} does not match its checksum"
    except FileNotFoundError as error:
        damage = f"{Path(error.filename).name} is missing"
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        damage = "the disk cannot read it"
    except (ValueError, LookupError, TypeError, AttributeError):
        damage = f"{MARKER} cannot be read"
    return next(filter(None, ranks.gather(damage)), None)


def read_checkpoint(folder: Path, states: Mapping[str, Stateful]) -> None:
    """Each rank reads the stretches that it now holds, from whichever files have them."""
    with ExitStack() as files, torch.no_grad():
        stored: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        for path in sorted(folder.glob("rank-*.safetensors")):
            file = files.enter_context(safe_open(path, "pt"))
            for key in file.keys():  # noqa: SIM118
                name, _, start = key.rpartition("@")
                stored[name].append((int(start), file.get_slice(key)))
        for owner, state in states.items():
            for piece in state.pieces():
                name = f"{owner}/{piece.name}"
                if _fill(piece.values, piece.start, stored[name]) != len(piece.values):
                    raise InvalidSpec(f"{folder} lacks part of {name}. Resume with the image that wrote it.")
    saved = json.loads((folder / STATE).read_bytes())
    for owner, state in states.items():
        state.load_state_dict(saved[owner])


def _fill(values: torch.Tensor, start: int, stored: list[tuple[int, Any]]) -> int:
    filled = 0
    for stored_start, stretch in stored:
        first, end = max(start, stored_start), min(start + len(values), stored_start + stretch.get_shape()[0])
        if first < end:
            values[first - start : end - start] = stretch[first - stored_start : end - stored_start]
            filled += end - first
    return filled


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
