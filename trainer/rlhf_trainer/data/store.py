"""The run folder's own copy of every input, named by its digest and pinned for each revision.

Later phases read only these copies. So they need no network, and an unrelated edit never picks up a hub branch
that has moved or a file that has changed.
"""

import hashlib
import json
import shutil
import uuid
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled

from rlhf_api.data_files import local_files
from rlhf_api.outcomes import InvalidSpec, PhaseError, Unreachable
from rlhf_api.pipeline import Input
from rlhf_api.runs import PhaseRequest, write_atomically
from rlhf_trainer.data.fetching import fetch_local, fetch_remote

DIGEST_LENGTH = 16
STORED_NAMES = {"function": "reward.py"}
MODEL_FILES = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken"]
MODEL_CODE = "*.py"
# Sub-folders hold exports for other runtimes, and `consolidated` the same weights a second time.
NOT_MODEL_FILES = ["*/*", "consolidated*"]


class InputStore:
    def __init__(self, request: PhaseRequest) -> None:
        self._request, self._root = request, request.run.inputs
        self._new_pins: dict[Path, str] = {}
        self._model_files = [*MODEL_FILES, MODEL_CODE] if request.spec.trust_remote_code else MODEL_FILES

    def add(self, fill: Callable[[Path], object]) -> Path:
        """Stores what `fill` writes. The name of the folder returned is its digest."""
        (staging := self._root / f".staging-{uuid.uuid4().hex}").mkdir(parents=True)
        try:
            fill(staging)
            folder = self._root / _digest(staging)
            if not folder.exists():
                staging.rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return folder

    def fetch(self, item: Input) -> Path:
        spec = self._request.spec
        identity = [item.kind, item.reference, spec.revision, self._request.stamps.get(item.reference)]
        if item.is_model and spec.trust_remote_code:
            identity.append(MODEL_CODE)
        if self._delivered(item):
            # Kustomize gives a ConfigMap a new name with each change of its contents.
            identity += [source.config_map for source in spec.files]
        pin = self._root / "pins" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:DIGEST_LENGTH]
        digest = pin.read_text() if pin.exists() else self._new_pins.get(pin)
        if digest is None or not (self._root / digest).exists():
            copy = {"data": self._copy_data, "function": self._copy_file}.get(item.kind, self._copy_model)
            digest = self._new_pins[pin] = self.add(lambda folder: copy(item, folder)).name
        return self._root / digest

    def pin(self) -> None:
        """Called once all inputs have proved usable, so that a broken file is read afresh when it is mended."""
        for pin, digest in self._new_pins.items():
            pin.parent.mkdir(exist_ok=True)
            write_atomically(pin, digest)

    def _delivered(self, item: Input) -> Path | None:
        """The path among spec.files that `item` names."""
        if self._request.files_folder is None or item.is_model or Path(item.reference).is_absolute():
            return None
        found = local_files(self._request.files_folder, item.reference)
        return self._request.files_folder / item.reference if found else None

    def _local_path(self, item: Input) -> Path:
        return self._delivered(item) or self._request.base_folder / item.reference

    def _is_model_file(self, name: str) -> bool:
        return any(fnmatch(name, wanted) for wanted in self._model_files) and not any(
            fnmatch(name, unwanted) for unwanted in NOT_MODEL_FILES
        )

    def _copy_data(self, item: Input, folder: Path) -> None:
        request, label = self._request, f"spec.{item.field} ({item.reference})"
        if "://" in item.reference:
            fetch_remote(label, item.reference, folder)
            return
        base = request.files_folder if request.files_folder and self._delivered(item) else request.base_folder
        hint = ", and spec.files has no such file" if request.files_folder else ""
        fetch_local(label, item.reference, base, request.runs_root, hint, folder)

    def _copy_file(self, item: Input, folder: Path) -> None:
        path = self._local_path(item)
        try:
            if not path.is_file():
                problem = "is not a file" if path.exists() else "does not exist"
                elsewhere = ", and spec.files has no such file" if self._request.files_folder else ""
                raise OSError(0, f"{path} {problem}{elsewhere}. Relative paths start at {self._request.base_folder}")
            source = path.open("rb")
        except OSError as error:
            raise InvalidSpec(f"spec.{item.field} ({item.reference}) cannot be read: {error.strerror}.") from None
        with source, (folder / STORED_NAMES[item.kind]).open("wb") as target:
            shutil.copyfileobj(source, target)

    def _copy_model(self, item: Input, folder: Path) -> None:
        is_local = self._local_path(item).is_dir()
        source = self._local_path(item) if is_local else self._download(item)
        files = [file for file in sorted(source.iterdir()) if file.is_file() and self._is_model_file(file.name)]
        for needed in ("config.json", "*.safetensors"):
            if not any(fnmatch(file.name, needed) for file in files):
                raise InvalidSpec(
                    f"spec.{item.field} ({item.reference}) has no {needed}. "
                    "It must be a Hugging Face model with safetensors weights."
                )
        for file in files:
            # The hub's cache never changes a file in place, so a hard link is as safe as a copy.
            if is_local or not _link(file.resolve(), folder / file.name):
                shutil.copyfile(file, folder / file.name)

    def _download(self, item: Input) -> Path:
        name, _, revision = item.reference.partition("@")
        try:
            return Path(
                snapshot_download(
                    name, revision=revision or None, allow_patterns=self._model_files, ignore_patterns=NOT_MODEL_FILES
                )
            )
        except (HFValidationError, HfHubHTTPError, LocalEntryNotFoundError) as error:
            failure, on_hub = _hub_failure(error)
        raise failure(
            f"spec.{item.field} ({item.reference}) is not a folder at {self._local_path(item)}, and {on_hub}."
        )


def _hub_failure(error: BaseException) -> tuple[type[PhaseError], str]:
    """What a new try may mend is Unreachable, so that a busy hub does not fail a job for good."""
    if isinstance(error, LocalEntryNotFoundError):  # the client's look in its cache, after the real failure
        error = error.__cause__ or error
    if isinstance(error, HFValidationError):
        return InvalidSpec, "is not a hub id"
    if isinstance(error, OfflineModeIsEnabled):
        return InvalidSpec, "HF_HUB_OFFLINE forbids asking the hub for it. Check the path"
    if not isinstance(error, HfHubHTTPError):
        return Unreachable, "the hub cannot be reached. Check the name and the network"
    if (status := error.response.status_code) in (408, 429) or status >= 500:
        return Unreachable, f"the hub answers {status} for now. Try again later"
    return InvalidSpec, f"the hub answers {status} for it. Check the name; a gated model needs HF_TOKEN"


def _link(source: Path, target: Path) -> bool:
    try:
        target.hardlink_to(source)
    except OSError:  # another file system
        return False
    return True


def _digest(folder: Path) -> str:
    digests = {}
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:DIGEST_LENGTH]
