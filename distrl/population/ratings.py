"""Elo ratings: a lead of 400 points means odds of 10 to 1."""

from collections.abc import Sequence


def expected_score(lead: float) -> float:
    return float(1 / (1 + 10 ** (-lead / 400)))


def likeliest_rating(results: Sequence[tuple[float, Sequence[float]]]) -> float:
    """From each opponent's rating and the scores against it. One more draw with each keeps a clean sweep finite."""
    total = sum(sum(scores) + 0.5 for _, scores in results)
    low, high = min(rating for rating, _ in results) - 4000, max(rating for rating, _ in results) + 4000
    while high - low > 0.01:
        middle = (low + high) / 2
        expected = sum((len(scores) + 1) * expected_score(middle - rating) for rating, scores in results)
        low, high = (middle, high) if expected < total else (low, middle)
    return (low + high) / 2
