"""Turns the paired IMDb reviews of acmi-lab/counterfactually-augmented-data into preferences for the positive one.

python benchmarks/sentiment/pairs.py train_paired.tsv dev_paired.tsv >pairs.jsonl
"""

import argparse
import csv
import json
import re
from itertools import takewhile
from pathlib import Path


def preference(positive, negative):
    """Returns a preference pair. Its prompt is the reviews' common opening words, leaving each at least one word."""
    words = (re.findall(r"\s*\S+", review)[:-1] for review in (positive, negative))
    prompt = "".join(word for word, _ in takewhile(lambda both: both[0] == both[1], zip(*words, strict=False)))
    return {"prompt": prompt, "chosen": positive.removeprefix(prompt), "rejected": negative.removeprefix(prompt)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="from that repository's sentiment/combined/paired")
    for file in parser.parse_args().files:
        with file.open(encoding="utf-8", newline="") as lines:
            rows = csv.DictReader(lines, delimiter="\t")
            for pair in zip(rows, rows, strict=True):
                reviews = {row["Sentiment"]: row["Text"] for row in pair}
                print(json.dumps(preference(reviews["Positive"], reviews["Negative"])))


if __name__ == "__main__":
    main()
