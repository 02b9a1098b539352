"""Exit codes, and reports that must fit a termination message."""

import json

import pytest
from pydantic import ValidationError

from rlhf_api.outcomes import MAX_REPORT_BYTES, Outcome, Report
from rlhf_api.pipeline import function_digest_name


def sent(**fields):
    report = Report(phase="ppo", key="0123456789ab", outcome=Outcome.DIVERGED, **fields)
    text = report.termination_message()
    assert len(text.encode()) <= MAX_REPORT_BYTES
    return report, Report.model_validate_json(text)


def test_exit_codes_and_retries():
    assert {outcome.value: (outcome.exit_code, outcome.retryable) for outcome in Outcome} == {
        "Succeeded": (0, False),
        "InvalidSpec": (2, False),
        "InvalidData": (2, False),
        "GateFailed": (3, False),
        "Diverged": (3, False),
        "Interrupted": (143, True),
        "Crashed": (1, True),
        "OutOfMemory": (1, True),
        "Hung": (1, True),
        "StartTimeout": (1, False),
    }


def test_a_small_report_arrives_whole():
    report, received = sent(message="KL is 31", steps=7, metrics={"kl": 31.5}, digests={"model": "abc"})
    assert received == report


@pytest.mark.parametrize("character", ["x", "語", "🙂", "\x00", '"'])
def test_a_long_message_keeps_its_start(character):
    report, received = sent(message="line 7: " + character * 100_000, metrics={"kl": 1.0})
    assert received.message.startswith("line 7: " + character * 100)
    assert (received.key, received.outcome, received.metrics) == (report.key, report.outcome, report.metrics)


def test_metrics_give_way_to_a_short_message():
    _, received = sent(message="KL is 31", metrics={f"reward/{n:063}": 1 / 3 for n in range(200)})
    assert received.message == "KL is 31"
    assert 0 < len(received.metrics) < 200


def test_the_most_digests_that_a_spec_can_have_arrive_whole():
    names = ["model", "reward.baseModel", "ppo.critic.model", "data.sft", "data.reward", "data.ppo", "data.pretrain"]
    digests = dict.fromkeys([*names, *map(function_digest_name, range(16))], "f" * 64)
    _, received = sent(message="x" * 9000, metrics={f"m{n}": 0.1 for n in range(500)}, digests=digests)
    assert received.digests == digests


def test_digests_are_never_cut_silently():
    with pytest.raises(ValueError, match="digests"):
        sent(digests={"model": "f" * MAX_REPORT_BYTES})


def test_metrics_that_are_not_finite_do_not_make_a_report_unreadable():
    _, received = sent(metrics={"loss": float("nan"), "kl": float("inf"), "reward": 0.5})
    assert received.metrics == {"reward": 0.5}


def test_a_message_may_quote_a_file_name_that_is_not_utf_8():
    _, received = sent(message=b"caf\xe9.jsonl".decode(errors="surrogateescape"))
    assert received.message == "caf\\udce9.jsonl"


def test_fields_from_a_newer_trainer_are_skipped():
    text = '{"format": 1, "phase": "sft", "key": "k", "outcome": "Succeeded", "novelty": 1}'
    assert Report.model_validate_json(text).outcome is Outcome.SUCCEEDED


def test_a_report_that_was_changed_can_be_read_back():
    report, _ = sent()
    changed = report.model_copy(update={"metrics": {"kl": float("nan"), "wins": 3}, "message": "\udce9"})
    changed.metrics["loss"] = float("inf")
    written = json.loads(changed.model_dump_json())
    assert (written["metrics"], written["message"]) == ({"wins": 3}, "\\udce9")


@pytest.mark.parametrize("change", [{"seconds": float("nan")}, {"steps": 0.5}, {"outcome": "Fine"}], ids=str)
def test_a_change_that_could_not_be_read_back_is_refused(change):
    with pytest.raises(ValidationError):
        sent()[0].model_copy(update=change)


def test_a_stored_result_with_a_null_metric_opens():
    text = '{"format": 1, "phase": "evaluate", "key": "k", "outcome": "Succeeded", "metrics": {"kl": null, "wins": 3}}'
    assert Report.model_validate_json(text).metrics == {"wins": 3}
