"""Which cases of a long test run."""

import random


def sample(cases, count, seed):
    """One case from each of `count` equal stretches, so that the slowest-changing parameter varies too."""
    if count >= len(cases):
        return cases
    choose = random.Random(seed).randrange  # a text seeds it alike in every process
    return [cases[choose(n * len(cases) // count, (n + 1) * len(cases) // count)] for n in range(count)]
