import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oar_recipes.common.windows import max_packs, pack_windows


@given(st.integers(1, 13), st.integers(1, 13), st.integers(1, 6))
def test_a_patch_sees_its_own_window_and_nothing_else(rows, columns, side):
    packs = pack_windows((rows, columns), side, 2)
    places = packs["places"].ravel()
    np.testing.assert_array_equal(packs["members"].ravel()[places], np.arange(rows * columns * 2))
    assert (packs["windows"] >= 0).sum() == len(places)

    def alike(*keys):
        return np.logical_and.reduce([key[:, None] == key for key in keys])

    y, x = np.divmod(np.arange(len(places)) // 2, columns)
    seen = alike(places // packs["windows"].shape[1], packs["windows"].ravel()[places])
    np.testing.assert_array_equal(seen, alike(y // side, x // side))


@pytest.mark.parametrize("side", [1, 4, 5])
def test_no_grid_needs_more_packs_than_are_built_for(side):
    for grid in itertools.product(range(1, 12), [*range(1, 12), 203]):
        assert len(pack_windows(grid, side, 1)["members"]) <= max_packs(grid[0] * grid[1], side)


@pytest.mark.parametrize(("grid", "packs"), [((1, 64), 4), ((37, 37), 86), ((8, 8), 4)])
def test_short_windows_share_a_pack(grid, packs):
    assert pack_windows(grid, 4, 4)["members"].shape == (packs, 64)
