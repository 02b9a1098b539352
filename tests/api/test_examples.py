"""Every manifest that the repository shows is valid."""

import re
from pathlib import Path

import pytest

from rlhf_api.manifest import load_job
from rlhf_cli.main import validate

ROOT = Path(__file__).parents[2]
FILES = [file for folder in ("examples", "benchmarks", "cli") for file in sorted((ROOT / folder).rglob("*.yaml"))]
JOBS = [file for file in FILES if re.search(r"^kind: RLHFJob$", file.read_text(), re.MULTILINE)]


@pytest.mark.parametrize("file", JOBS, ids=lambda file: str(file.relative_to(ROOT)))
def test_it_passes_rlhf_validate(file, capsys):
    validate(file)
    assert "is valid" in capsys.readouterr().out


def test_the_readmes_manifest_is_valid(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    )
    assert load_job(path).name == "helper"
