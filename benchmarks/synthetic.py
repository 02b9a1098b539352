"""Synthetic text, in which each word is one token."""

import json
import random

WORDS = ["the", "film", "story", "was", "and", "very", "long", "good", "bad", "music", "acting", "not", "quite", "old"]


def write_rows(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_synthetic_pairs(path, count, prompt=(12, 12), answer=(8, 8)):
    """Writes `count` preference pairs. `prompt` and `answer` each give the fewest and the most words of that text."""
    generator = random.Random(0)

    def text(lengths):
        return "".join(f" {word}" for word in generator.choices(WORDS, k=generator.randint(*lengths)))

    write_rows(path, ({"prompt": text(prompt), "chosen": text(answer), "rejected": text(answer)} for _ in range(count)))
