import itertools

import pytest
from grids import select_pairwise_indices


@pytest.mark.parametrize("lengths", [(2, 2), (2, 3, 2, 2), (8, 4, 4, 3, 3)])
def test_select_pairwise_indices_for_any_two_axes_covers_every_pair(lengths):
    selected = select_pairwise_indices(lengths)
    for first, second in itertools.combinations(range(len(lengths)), 2):
        assert len({(indices[first], indices[second]) for indices in selected}) == lengths[first] * lengths[second]
