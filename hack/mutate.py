"""Puts classic RLHF bugs into a copy of the trainer, one at a time, and checks that the tests catch each."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The broadest oracle first, so that most bugs are caught within seconds. The rest of the suite follows.
TESTS = [
    "tests/trainer/test_against_plain_loops.py",
    "tests/trainer/test_methods.py",
    "tests/trainer/test_ppo.py",
    "tests/trainer",
]

# The bug: its file, the right code and the wrong code.
BUGS = {
    "GAE leaves out the last reward": (
        "advantages.py",
        "rewards.index_add(0, last_tokens, scores.to(rewards.dtype))",
        "rewards.index_add(0, last_tokens, 0 * scores.to(rewards.dtype))",
    ),
    "log-probs are shifted by one": ("batch.py", "return self.response_index - 1", "return self.response_index"),
    "the reference is scored without the temperature": (
        "ppo/scoring.py",
        "(exchanges, mini_batch_size, temperature=temperature)",
        "(exchanges, mini_batch_size)",
    ),
    "sampling leaves out the temperature": ("rollout/engine.py", "(logits / temperature).softmax", "logits.softmax"),
    "values are regressed on advantages": ("ppo/update.py", "item.returns for item", "item.advantages for item"),
    "the KL penalty has the wrong sign": (
        "advantages.py",
        "-kl_coefficient * log_ratios",
        "kl_coefficient * log_ratios",
    ),
    "the clipped loss takes the better bound": ("losses.py", "torch.maximum(-advantages", "torch.minimum(-advantages"),
    "dropout stays on": ("models/networks.py", "super().train(False)", "super().train(True)"),
    "EOS is masked as padding": (
        "batch.py",
        "        lengths = [item.size for item in exchanges]\n",
        "        lengths = [item.size for item in exchanges]\n        tokens = tokens.masked_fill(tokens == 0, 2)\n",
    ),
    "packed sequences attend to each other": (
        "models/networks.py",
        "PackedLayout(batch.lengths)",
        "PackedLayout([sum(batch.lengths)])",
    ),
    "each micro-batch is averaged on its own": (
        "engine/learner.py",
        "self._ranks.size / units if",
        "self._ranks.size / len(terms.loss) if",
    ),
    "DPO forgets its reference": ("losses.py", "beta * (logprobs - reference_logprobs)", "beta * logprobs"),
    "RLOO's baseline includes the response itself": ("advantages.py", " * samples / (samples - 1)", ""),
    "the KL loss leaves out the ratio": ("losses.py", "logprobs) * (logprobs - old_logprobs).exp()", "logprobs)"),
    "a dense reward is counted twice": ("advantages.py", "scores - sum_by_response(dense, lengths)", "scores"),
    "the critic values the state after each token": ("ppo/update.py", "before_tokens=True", "before_tokens=False"),
}


def first_failure(file, right, wrong):
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(ROOT / "trainer/rlhf_trainer", Path(folder, "rlhf_trainer"))
        source = (package / file).read_text()
        if source.count(right) != 1:
            sys.exit(f"{file} no longer holds exactly one {right!r}; update this list.")
        (package / file).write_text(source.replace(right, wrong))
        for tests in TESTS:
            command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", "-p", "no:cacheprovider", tests]
            run = subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": folder}, capture_output=True)
            if failure := re.search(r"^FAILED (.+?)(?: - .*)?$", run.stdout.decode(), re.MULTILINE):
                return failure[1]
    return None


def main():
    survivors = 0
    for name, change in BUGS.items():
        failure = first_failure(*change)
        print(f"{name}: {f'caught by {failure}' if failure else 'NOT CAUGHT'}", flush=True)
        survivors += failure is None
    sys.exit(1 if survivors else 0)


if __name__ == "__main__":
    main()
