"""A sample of the refusals that `python -m bench healing` makes up."""

from statistics import median

from bench import faults, healing


def test_made_up_refusals_heal():
    results = healing.measure(range(80))
    assert [one for one in results if not (one.is_healed and one.keeps_words)] == []
    assert min(len(one.attempts) for one in results) == 2
    assert median(len(one.attempts) for one in results if one.style in faults.NAMING_THE_PLACE) == 2
