import pytest

from ringfuse.torch._history import History


def surprises(items):
    history, missed = History(), []
    for place, item in enumerate(items):
        if history.expected != item:
            missed.append(place)
        history.add(item)
    return missed


@pytest.mark.parametrize("pattern", ["a", "ab", "aaaaab", "abacab", "a" * 63 + "b"])
def test_a_pattern_is_expected_once_it_has_come_twice(pattern):
    assert max(surprises(pattern * 6)) < 2 * len(pattern)


@pytest.mark.parametrize("pattern", ["a", "ab", "aab"])
def test_one_odd_item_is_soon_forgotten(pattern):
    before = pattern * 20 + "x"
    assert max(surprises(before + pattern * 20)) <= len(before) + 2 * len(pattern)
