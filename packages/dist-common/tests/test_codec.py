"""What travels between ranks arrives as it was, and nothing else does."""

import collections
import dataclasses
import fractions
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from dist_common.contract import Recipe
from dist_common.ranks import Encoded, decode, encode, parcels
from hypothesis import given, settings
from hypothesis import strategies as st

Pair = collections.namedtuple("Pair", "x y")
keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
values = st.recursive(
    keys | st.floats(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


def sent(value):
    """As through the chief, who passes it on in a message of its own."""
    relayed = encode(("reply", [encode(value)]))
    return decode(decode(Encoded(np.frombuffer(bytearray().join(relayed.chunks), "u1")))[1][0])


def forged(outline):
    text = json.dumps(outline).encode()
    return Encoded(len(text).to_bytes(8) + text + bytes(8))


@settings(derandomize=True, database=None, deadline=None)
@given(values)
def test_python_values(value):
    assert repr(sent(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {1, (2, frozenset("a"))},
        collections.OrderedDict(b=1, a=2),
        Pair(1, [Pair(2, 3)]),
        Recipe(True, False, ("lstm",)),
        np.float64(0.1),
        np.bool_(True),
        np.str_("é"),
        ml_dtypes.bfloat16(1.5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_keep_their_type(value):
    assert (sent(value), type(sent(value))) == (value, type(value))


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">i4").reshape(2, 3, 4).T[::2],
        np.array(2.5),
        np.zeros((0, 3), "float16"),
        np.array([1.5, -2], ml_dtypes.bfloat16),
        np.array([1.5, -2], ml_dtypes.float8_e5m2),
        np.array([["a", "déjà"]]),
        np.array(["a", "déjà"], np.dtypes.StringDType()),
        np.array([[b"a\0", "b"], [None, 1]], object),
        np.fromiter([[1, 2], [3, 4]], object),
        np.array(["2020-01-02"], "datetime64[D]"),
        np.array([(1, (2.0, 3.0))], [("id", "i2"), ("place", "f4", (2,))]),
        np.array([(1, "a")], [("id", "i2"), ("name", "O")]),
    ],
    ids=lambda array: str(array.dtype),
)
def test_arrays(array):
    found = sent([b"odd", array])[1]
    np.testing.assert_array_equal(found, array, strict=True)
    assert found.flags.writeable
    assert found.flags.aligned


def test_a_large_array_is_not_copied():
    array = np.ones(1 << 16)
    assert np.shares_memory(encode([encode(array)]).chunks[-1], array)
    message = np.frombuffer(bytearray().join(encode(array).chunks), "u1")
    assert np.shares_memory(decode(Encoded(message)), message)


def test_a_named_tuple_that_is_unknown_here_keeps_its_fields():
    assert decode(forged(["named", "elsewhere", "Batch", ["x"], ["list", 1]])).x == 1


def test_other_objects_are_not_sent():
    for value in (fractions.Fraction(1, 3), dataclasses.make_dataclass("Theirs", [])()):
        with pytest.raises(TypeError, match=f"A {type(value).__name__} cannot be sent"):
            encode(np.array([value]))


@pytest.mark.parametrize(
    "outline",
    [
        ["dataclass", "subprocess", "Popen", ["list"]],
        ["registered", "unknown", 1],
        ["array", [1], "|O", 0, 8],
        ["array", [9], "<f8", 0, 8],
    ],
)
def test_only_plain_data_is_read(outline):
    with pytest.raises((ValueError, TypeError)):
        decode(forged(outline))


def test_a_pickle_is_opened_only_with_the_key_that_signed_it(monkeypatch):
    parcel = sent(parcels.wrap(fractions.Fraction(1, 3), b"ours"))
    assert parcels.unwrap(parcel, b"ours") * 3 == 1
    monkeypatch.delattr(pickle, "loads")
    for key in (None, b"theirs"):
        with pytest.raises(RuntimeError, match="not signed"):
            parcels.unwrap(parcel, key)
