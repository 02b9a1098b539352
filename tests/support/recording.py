"""A reward function that writes down every response it scores, so that tests can see whole rollouts."""

import json

SOURCE = """
import json, os

def score(prompts, completions, completion_ids, **columns):
    with open({log!r} + os.environ.get("RANK", "-of-a-worker"), "a") as log:
        log.write(json.dumps(list(zip(prompts, completion_ids))) + "\\n")
    return [{expression} for text, ids in zip(completions, completion_ids)]
"""


def write_reward(base, name="recorded", expression="sum(ids) % 7 - 2.5"):
    """Returns the entry for ppo.rewards."""
    (base / f"{name}.py").write_text(SOURCE.format(log=str(base / f"{name}.rank"), expression=expression))
    return {"name": "recorded", "function": f"{name}.py:score"}


def rollouts(base, name="recorded"):
    """For each call, the (prompt, response tokens) of all ranks. Every rank must have had a share of each."""
    logs = [map(json.loads, file.read_text().splitlines()) for file in sorted(base.glob(f"{name}.rank*"))]
    return [[tuple(item) for share in shares for item in share] for shares in zip(*logs, strict=True)]
