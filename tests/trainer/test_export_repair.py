"""An export to a folder from which files were deleted."""

import shutil

import pytest

import harness
from rlhf_api.outputs import finished_result


@pytest.mark.parametrize("deleted", ["", "config.json", "model.safetensors", "README.md"])
def test_deleted_files_are_exported_again(shared_base, tmp_path, deleted):
    target = tmp_path / "exported"
    request = harness.train(shared_base, phases=["sft"], export={"path": str(target)}).request("export")
    harness.run_phase(request)
    whole = {file.name: file.read_bytes() for file in target.iterdir()}
    assert finished_result(request).message == f"The model is exported to {target}"

    (target / deleted).unlink() if deleted else shutil.rmtree(target)
    assert finished_result(request) is None
    harness.run_phase(request)
    assert {file.name: file.read_bytes() for file in target.iterdir()} == whole
    assert list(tmp_path.iterdir()) == [target]
