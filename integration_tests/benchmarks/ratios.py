"""How the product compares with another contender."""

from statistics import median


def speedup(timings, contender):
    """Stock's settings are among the expert's, so a choice that proved slower does not count."""
    rivals = [contender, "stock"] if contender == "hand_tuned" else [contender]
    return min(median(timings[rival]) for rival in rivals) / median(timings["product"])
