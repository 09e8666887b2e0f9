import pytest

from tests.compatibility.surface import python_facts, snapshot, surface


def test_nothing_has_left_the_public_surface():
    assert sorted(snapshot() - surface()) == [], "programs depend on these; put them back"


def test_whatever_is_public_was_made_so_on_purpose():
    assert sorted(surface() - snapshot()) == [], (
        "to keep these for ever: python -m tests.compatibility.surface"
    )


async def awaited(a, b=1): ...


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, c=2: 0, False),
        (lambda a: 0, True),
        (lambda a, renamed=1: 0, True),
        (lambda a, c=2, b=1: 0, True),
        (lambda a, b: 0, True),
        (lambda a, *, b=1: 0, True),
        (lambda a, b=1, *, required: 0, True),
        (awaited, True),
    ],
)
def test_a_change_that_would_break_a_caller_takes_a_fact_away(changed, breaks):
    released = set(python_facts("f", lambda a, b=1: 0))
    assert bool(released - set(python_facts("f", changed))) == breaks
