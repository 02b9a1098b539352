import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_api.training import Ppo, Sft
from rlhf_trainer.batch import plan_micro_batches
from rlhf_trainer.schedule import (
    clip_range_at,
    learning_rate_factor,
    ppo_steps,
    supervised_order,
    temperature_at,
    total_steps,
)


def test_each_epoch_gives_every_row_once_in_a_new_order():
    settings = Sft(epochs=2, batchSize=16)
    batches = [supervised_order(settings, 50, seed=1).batch(step) for step in range(1, total_steps(settings, 50) + 1)]
    assert list(map(len, batches)) == [16] * 6 + [4]
    rows = [row for batch in batches for row in batch]
    assert sorted(rows[:50]) == sorted(rows[50:]) == list(range(50))
    assert rows[:50] != rows[50:]


def test_max_steps_overrides_epochs():
    settings = Sft(epochs=1, maxSteps=9, batchSize=16)
    assert total_steps(settings, 50) == 9
    assert len(supervised_order(settings, 50, seed=1).batch(9)) == 16


def test_a_ppo_epoch_is_a_pass_over_the_prompts():
    assert ppo_steps(Ppo(batchSize=16, samplesPerPrompt=4, epochs=2), 50) == 25


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_learning_rate(schedule, expected):
    settings = Sft(learningRateSchedule=schedule, warmupSteps=2)
    assert [learning_rate_factor(settings, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)


def test_temperature_and_clip_range():
    ppo = Ppo(temperature=0.8, temperatureDecay={"factor": 0.5, "everySteps": 2}, clipRange=0.1, finalClipRange=0.3)
    assert [temperature_at(ppo, step) for step in range(1, 6)] == pytest.approx([0.8, 0.8, 0.4, 0.4, 0.2])
    assert [clip_range_at(ppo, step, 5) for step in range(1, 6)] == pytest.approx([0.1, 0.15, 0.2, 0.25, 0.3])


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 100))
def test_a_plan_covers_each_item_once_in_equally_many_passes(sizes, ranks, budget):
    plans = plan_micro_batches(sizes, ranks, budget)
    micro_batches = [indices for plan in plans for indices in plan]
    assert sorted(index for indices in micro_batches for index in indices) == list(range(len(sizes)))
    assert len(plans) == ranks
    assert len({len(plan) for plan in plans}) == 1
    assert all(len(indices) == 1 or sum(sizes[index] for index in indices) <= budget for indices in micro_batches)
    loads = [sum(sizes[index] for indices in plan for index in indices) for plan in plans]
    assert max(loads) - min(loads) <= max(sizes)


def test_short_sequences_fill_the_room_beside_long_ones():
    # Cut in order of length, they would take a fourth pass: 70, 60, 55 + 45, and 35 + 20.
    assert plan_micro_batches([20, 70, 35, 60, 45, 55], 1, 100) == [[[5, 4], [3, 2], [1, 0]]]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(1, 100))
def test_a_ranks_plan_is_first_fit_decreasing_with_the_light_passes_last(sizes, budget):
    bins = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        fitting = [held for held in bins if sum(sizes[at] for at in [*held, index]) <= budget]
        if fitting:
            fitting[0].append(index)
        else:
            bins.append([index])
    (plan,) = plan_micro_batches(sizes, 1, budget)
    assert sorted(plan) == sorted(bins)
    loads = [sum(sizes[index] for index in indices) for indices in plan]
    assert loads == sorted(loads, reverse=True)
