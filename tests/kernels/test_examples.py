import numpy as np
import pytest

from mixlab.kernels.examples import gist_row, packed_row
from mixlab.model.layouts.full import Full
from mixlab.model.layouts.gist import Gist
from mixlab.model.layouts.window import Window


@pytest.mark.parametrize(
    ("row", "layout", "document"),
    [
        (packed_row(403), Full(), 403),
        (packed_row(403, document=90), Full(), 90),
        (packed_row(403, window=50), Window(window=50), 403),
        (gist_row(403, ratio=4), Gist(), 403),
        (gist_row(403, ratio=8), Gist(ratio=8), 403),
    ],
)
def test_the_benchmarks_rows_are_those_of_the_layouts(row, layout, document):
    expected = layout.arrange(np.arange(403)[None] % document).patterns[0].ranges
    np.testing.assert_array_equal(row, expected, strict=True)
