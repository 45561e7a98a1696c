"""Parameter grids whose default run covers every pair of values."""

import itertools

import pytest
from allpairspy import AllPairs


def _get_pairs(indices):
    return set(itertools.combinations(enumerate(indices), 2))


def select_pairwise_indices(lengths):
    """Returns tuples of one index per axis, in which any two values of any two axes occur together."""
    axes = [range(length) for length in lengths]
    selected = [tuple(indices) for indices in AllPairs([list(axis) for axis in axes])]
    covered = set().union(*map(_get_pairs, selected))
    # AllPairs is greedy, and may stop before it has covered every pair.
    while True:
        best = max(itertools.product(*axes), key=lambda indices: len(_get_pairs(indices) - covered))
        if _get_pairs(best) <= covered:
            return selected
        selected.append(best)
        covered |= _get_pairs(best)


def parametrize_pairwise(**axes):
    """Parametrizes a test with a pairwise subset of the product of `axes`."""
    values = [list(axis) for axis in axes.values()]
    selected = select_pairwise_indices(map(len, values))
    return pytest.mark.parametrize(list(axes), [[axis[i] for axis, i in zip(values, case)] for case in selected])


def parametrize_grid(default_cases, **axes):
    """Parametrizes a test with the product of `axes`. Cases that are not in `default_cases` are marked as slow."""
    cases = list(itertools.product(*axes.values()))
    assert set(default_cases) <= set(cases), f"default_cases must be in the grid, but got {default_cases}"
    parameters = [pytest.param(*case, marks=() if case in default_cases else pytest.mark.slow) for case in cases]
    return pytest.mark.parametrize(list(axes), parameters)
