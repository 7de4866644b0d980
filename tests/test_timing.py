import itertools

import pytest

from intarsia.timing import Clock, Estimate, Race, alternate, clock, race, timed_by


@pytest.mark.parametrize(
    ("count", "low", "high"), [(5, 1, 5), (6, 1, 6), (9, 2, 8), (15, 4, 12), (20, 6, 15), (100, 40, 61)]
)
def test_the_interval_uses_the_ranks_of_the_sign_test(count, low, high):
    assert Estimate.of(range(count, 0, -1)) == Estimate((count + 1) / 2, low, high)


def test_rounds_interleave_and_paired_ratios_cancel_drift():
    order = []

    def turn(name, ms):
        order.append(name)
        return ms * 3 ** ((len(order) - 1) // 2)

    result = alternate({"a": lambda: turn("a", 1), "b": lambda: turn("b", 2)}, rounds=4)
    assert "".join(order) == "abbaabba"
    assert result.speedup("a", over="b") == Estimate(2, 2, 2)


@pytest.mark.parametrize(
    ("second_ms", "rounds"), [([2, 3], 4), ([1.02, 1.05], 6), ([1], 4), ([0.95, 1.05], 15)]
)
def test_a_race_ends_once_its_leaders_are_clear(second_ms, rounds):
    stragglers = {"third": lambda: 10, "fourth": itertools.cycle([9, 12]).__next__}
    turns = {"first": lambda: 1, "second": itertools.cycle(second_ms).__next__, **stragglers}
    assert len(alternate(turns, 15, is_over=Race.has_clear_leaders).rounds_ms["first"]) == rounds


def test_a_race_reads_a_supplied_clock_only_within_its_block():
    class ByLength(Clock):
        def turn_ms(self, contender, call, seconds):
            return len(contender)

    with timed_by(ByLength()):
        result = race({"a": list, "four": list}, 1)
    assert result.speedup("a", over="four") == Estimate(4, 4, 4)
    assert type(clock()) is Clock
