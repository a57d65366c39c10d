"""Promise 1: on any number of devices, the numbers are those of stock Keras on one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from . import drawn
from .cases import CASES
from .harness import assert_same_as_stock
from .own_code import OWN_CODE
from .programs import PROGRAMS

pytestmark = pytest.mark.parity


@pytest.mark.parametrize("name", CASES)
def test_same_numbers_as_stock_keras(name, scope):
    assert_same_as_stock(CASES[name], scope)


@pytest.mark.several_devices
@pytest.mark.parametrize("name", OWN_CODE | PROGRAMS)
def test_same_numbers_from_the_users_own_code(name, scope):
    assert_same_as_stock((OWN_CODE | PROGRAMS)[name], scope)


@given(
    data=st.data(),
    middle=st.lists(st.sampled_from(sorted(drawn.MIDDLE_LAYERS)), max_size=3, unique=True),
    settings=st.fixed_dictionaries({k: st.sampled_from(v) for k, v in drawn.CHOICES.items()}),
)
@pytest.mark.timeout(0)
def test_any_model_rows_batch_size_and_device_count(scope, data, middle, settings):
    with scope() as runtime:
        most = runtime.num_replicas_in_sync // runtime.world_size
    # Counted down, so that the simplest example is the one with every device.
    devices = most - data.draw(st.integers(0, most - 1), label="devices left out")
    assert_same_as_stock(
        lambda: drawn.program(middle=middle, **settings), lambda: scope(num_devices=devices)
    )
