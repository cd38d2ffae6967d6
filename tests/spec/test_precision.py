import numpy as np
import pytest
import torch

from sparsecheck import InputError
from sparsecheck.spec.precision import PRECISIONS, canonical_dtype


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_rounding_agrees_with_torch(name):
    rng = np.random.default_rng(0)
    values = rng.normal(size=50_000) * 10.0 ** rng.integers(-9, 4, size=50_000)
    ties = 1 + np.arange(64) * 2.0**-11, 1 + np.arange(64) * 2.0**-8
    values = np.concatenate([values, *ties, [np.nan, np.inf, -np.inf, 0.0]]).astype(np.float32)
    expected = torch.from_numpy(values).to(getattr(torch, name)).float().numpy()
    np.testing.assert_array_equal(PRECISIONS[name].round(values), expected)


@pytest.mark.parametrize("spelling", ["fp16", " Half", "FLOAT16", "torch.float16", torch.half])
def test_a_dtype_has_many_spellings(spelling):
    assert canonical_dtype(spelling) == "float16"


def test_an_unknown_dtype_gets_the_nearest_name():
    with pytest.raises(InputError, match=r"dtype is 'bflot16'.*did you mean bfloat16"):
        canonical_dtype("bflot16")


def test_float16_rounding_is_numpy_s_at_every_value_and_every_tie():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    sizes = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([sizes, -sizes])
    expected = values.astype(np.float16).astype(np.float32)
    assert PRECISIONS["float16"].round(values).tobytes() == expected.tobytes()


def test_float8_rounding_is_torch_s_at_every_value_and_every_tie_but_saturates():
    eights = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    ties = (eights[:-1] + eights[1:]) / 2
    sizes = np.concatenate([eights, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([sizes, -sizes])
    expected = torch.from_numpy(values).to(torch.float8_e4m3fn).float().numpy()
    rounded = PRECISIONS["float8_e4m3fn"].round
    assert rounded(values).tobytes() == expected.tobytes()
    beyond = rounded(np.array([465, -1e30, np.inf, np.nan]))
    np.testing.assert_array_equal(beyond, [448, -448, 448, np.nan])


@pytest.mark.parametrize(("name", "tie"), [("float16", 1 + 2**-11), ("float8_e4m3fn", 1 + 2**-4)])
def test_float64_is_rounded_by_way_of_float32_as_stored_digests_assume(name, tie):
    assert PRECISIONS[name].round(np.array([tie + 2**-40])) == 1
