"""Writes speed.json and speed.png, as benchmarks/speed/run.py does, beside the benchmark.json that it is given."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks/speed"))

from chart import draw


def main() -> None:
    part = Path(sys.argv[1])
    file = part.with_name("speed.json")
    cases = json.loads(file.read_text()) if file.exists() else {}
    for command in json.loads(part.read_text())["commands"].values():
        cases |= command["figures"]
    file.write_text(json.dumps(cases, indent=2) + "\n")
    draw(cases, part.with_name("speed.png"))


if __name__ == "__main__":
    main()
