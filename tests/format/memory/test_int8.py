"""The arithmetic of the int8 encoding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from varied import array, int8_edges, rounded, writer

from featcache.format.memory import int8, kernel, numpy_int8
from featcache.format.tensor import DTYPES, INT8_DTYPES

each_dtype = pytest.mark.parametrize("dtype", INT8_DTYPES)


@pytest.fixture(autouse=True, scope="module", params=["compiled", "numpy"])
def both_kernels(request):
    if request.param == "compiled" and kernel.compiled is None:
        pytest.skip("The C extension is not built.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "compiled", kernel.compiled if request.param == "compiled" else None)
        yield


def through(values):
    """The stored bytes of these matrices, and the numbers that come back."""
    flat = np.concatenate([value.ravel() for value in values])
    widths, counts = np.array([(value.shape[1], value.size) for value in values]).T
    stored = int8.encode(flat, widths, counts)
    return stored, int8.decode(stored, widths, counts, flat.dtype)


def blocks(dtype):
    """A block for every 16-bit number, or for some in every binade of float32, that has it as its greatest."""
    kind, rng = DTYPES[dtype], np.random.default_rng(0)
    top = 0x7C00 if dtype == "float16" else 0x7F80
    bits = (
        np.arange(top, dtype="u2")
        if kind.itemsize == 2
        else np.arange(top, dtype="u4") << 16 | rng.integers(1 << 16, size=top, dtype="u4")
    )
    greatest = bits.view(kind).astype(np.float64)[:, None]
    return (
        greatest * np.hstack([rng.choice([-1, 1], (top, 1)), rng.uniform(-1, 1, (top, 30)), np.zeros((top, 1))])
    ).astype(kind)


@settings(max_examples=60)
@given(
    st.sampled_from(INT8_DTYPES),
    st.lists(
        st.tuples(st.integers(0, 4), st.integers(0, 100) | st.sampled_from([32, 64])), min_size=1, max_size=4
    ),
    st.integers(0, 99),
)
def test_any_shapes_give_the_bytes_and_values_of_the_spec(dtype, shapes, seed):
    values = [
        int8_edges(dtype, *shape, seed=seed) if seed % 3 else array(dtype, shape, seed) for shape in shapes
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numpy_int8, "PIECE_BLOCKS", 5)
        stored, back = through(values)
    assert stored.tobytes() == b"".join(writer.int8_bytes(dtype, value) for value in values)
    assert back.tobytes() == b"".join(rounded(value).tobytes() for value in values)


@each_dtype
def test_numbers_of_any_size_stay_finite_and_within_a_step_and_zeros_stay_zeros(dtype):
    values = blocks(dtype)
    exact, back = values.astype(np.float64), through([values])[1].astype(np.float64).reshape(values.shape)
    assert np.isfinite(back).all() and not back[exact == 0].any() and (back * exact >= 0).all()
    steps = np.maximum(abs(exact).max(axis=1, keepdims=True) / 127, 2.0**-125)
    assert (abs(back - exact) <= 1.01 * steps).all()


@each_dtype
@pytest.mark.parametrize("both_kernels", ["compiled"], indirect=True)
def test_every_scale_and_level_gives_the_bits_that_numpy_gives(dtype):
    values = blocks(dtype)
    assert np.array_equal(
        through([values])[0], numpy_int8.encode(values.ravel(), np.array([32]), np.array([values.size]))
    )
    scales = np.arange(numpy_int8.LEAST_SCALE, numpy_int8.GREATEST_SCALE[dtype] + 1, dtype="<u2")
    stored = np.empty((len(scales), 8, 34), np.uint8)
    stored[..., :2], stored[..., 2:] = scales.view(np.uint8).reshape(-1, 1, 2), np.arange(256).reshape(8, 32)
    # Whole blocks take other instructions than short ones.
    for width in 32, 31:
        run = stored[:, :, : width + 2].ravel(), np.array([width])
        counts = run[0].size // (width + 2) * run[1]
        found = int8.decode(*run, counts, DTYPES[dtype])
        assert found.tobytes() == numpy_int8.decode(*run, counts, DTYPES[dtype]).tobytes()


@each_dtype
def test_what_was_read_is_stored_again_as_the_same_bytes(dtype):
    stored, back = through([blocks(dtype)])
    assert np.array_equal(through([back.reshape(-1, 32)])[0], stored)


@each_dtype
def test_flushing_subnormal_numbers_changes_nothing(dtype):
    values = blocks(dtype)[:3000]
    expected = [part.tobytes() for part in through([values])]
    try:
        torch.set_flush_denormal(True)
        assert [part.tobytes() for part in through([values])] == expected
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("both_kernels", ["compiled"], indirect=True)
@pytest.mark.parametrize(("width", "count"), [(32, 64), (8, 32), (1, 32), (16, 16)])
def test_the_kernel_refuses_runs_that_are_not_the_size_of_their_bytes(width, count):
    with pytest.raises(ValueError, match="do not fit"):
        int8.decode(np.zeros(34, np.uint8), np.array([width]), np.array([count]), DTYPES["float16"])
