"""Whatever sizes the solver picks, the constraints hold."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from branchify.rewrite.analyse.widths import (
    cut,
    divide,
    equal_part,
    fix,
    join,
    new_width,
    size_of,
    spaces_in,
    tie,
)


@st.composite
def concatenation(draw, total):
    bounds = sorted({0, total, *draw(st.lists(st.integers(1, total), max_size=3))})
    return join([new_width(stop - start) for start, stop in pairwise(bounds)])


def resized(data, dims):
    return {space: data.draw(st.integers(1, 50)) for space in spaces_in(dims) if not space.fixed}


@given(st.data(), st.integers(2, 6), st.integers(2, 12))
def test_constraints_hold_at_any_sizes(data, count, unit):
    total = count * unit
    a, b, c = (data.draw(concatenation(total)) for _ in range(3))
    offset = data.draw(st.integers(0, total))
    head, tail = cut(a, 0, offset), cut(a, offset, total)
    part, quotient = equal_part(b, count), divide(c, count)
    tie(a, b)
    tie(join([tail, head]), c)
    assert [size_of(dim) for dim in (a, head, part, quotient)] == [total, offset, unit, unit]

    sizes = resized(data, [a, b, c])
    lengths = [size_of(dim, sizes) for dim in (a, b, c, join([head, tail]))]
    assert set(lengths) == {count * size_of(part, sizes)} == {count * size_of(quotient, sizes)}


def test_fixing_one_side_of_a_tie_fixes_only_what_it_touches():
    stream, extra, other = new_width(24), new_width(8), new_width(32)
    tie(join([stream, extra]), other)
    fix(stream)
    assert [(space.size, space.fixed) for space in spaces_in(other)] == [(24, True), (8, False)]
