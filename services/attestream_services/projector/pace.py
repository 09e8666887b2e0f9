"""How long a projector that has caught up lets commits gather, since each transaction has a fixed cost."""

MIN_PAUSE_S = 0.005
MAX_PAUSE_S = 0.2


def next_pause_s(last_pause_s: float, commits: int) -> float:
    """Longer for as long as several commits gather in a pause. So a quiet log is shown at once."""
    return min(2 * last_pause_s, MAX_PAUSE_S) if commits > 1 else MIN_PAUSE_S
