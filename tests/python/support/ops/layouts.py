"""Arrays that are misaligned and strided, with a junk value in their gaps."""

import numpy as np

JUNK = 99


def put_with_gaps(target, values, dtype, gap=3, shift=1):
    """`values` as a view into an array that is wider in each axis but the first.

    Returns both.
    """
    whole = target.put(np.pad(values, _margins(values, gap, shift), constant_values=JUNK), dtype)
    return whole[_inside(values, shift)], whole


def assert_gaps_untouched(target, whole, values, shift=1):
    host = target.get(whole)
    host[_inside(values, shift)] = JUNK
    assert (host == JUNK).all()


def _margins(values, gap, shift):
    return [(0, 0), *[(shift, gap)] * (values.ndim - 1)]


def _inside(values, shift):
    return (slice(None), *(slice(shift, shift + extent) for extent in values.shape[1:]))
