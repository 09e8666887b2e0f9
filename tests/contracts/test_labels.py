"""The rule by which labels pass down."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attestream_contracts.runs.labels import Labels, Link, below, filters_for, has_labels

IDS = st.sampled_from("abcdef")
LABELS = st.dictionaries(st.sampled_from(["k", "j", "k=1"]), st.sampled_from(["", "1", "1:2"]))
LINKS = st.dictionaries(IDS, st.builds(Link, st.none() | IDS, LABELS))


def nearest_first(links, run):
    labels, seen = {}, set()
    while run in links and run not in seen:
        seen.add(run)
        run, labels = links[run].parent, links[run].labels | labels
    return labels


@settings(derandomize=True, max_examples=100, deadline=None)
@given(LINKS, st.permutations("abcdef"))
def test_the_nearest_value_wins_in_any_graph_and_any_order_of_asking(links, order):
    labels = Labels(links.get)
    assert [dict(labels.of(run)) for run in order] == [nearest_first(links, run) for run in order]


def test_each_run_of_a_long_line_is_looked_up_once():
    asked = []

    def find(run):
        asked.append(run)
        return Link(str(int(run) - 1) if run != "0" else None, {run: "x"})

    labels = Labels(find)
    assert [len(labels.of(str(number))) for number in (9999, 0, 5000)] == [10_000, 1, 5001]
    assert len(asked) == 10_000


@pytest.mark.parametrize("text", ["k", "k=1", "k:1", "k=1=1:2", "k=1:1:2", "k=", "j", "j=", "1", "k=2", ""])
def test_a_filter_matches_in_the_ways_that_are_listed(text):
    for labels in ({"k": "1"}, {"k=1": "1:2"}, {"j": ""}, {}):
        listed = any(text in filters_for(*label) for label in labels.items())
        assert has_labels(labels, [text]) == listed


def test_all_filters_must_match():
    assert has_labels({"a": "1", "b": "2"}, ["a=1", "b"])
    assert not has_labels({"a": "1", "b": "2"}, ["a=1", "b=1"])


def test_below_gives_each_run_once_even_in_a_cycle():
    assert below(["a", "c"], {"a": ["b", "c"], "b": ["a", "d"]}.get) == ["a", "c", "b", "d"]
