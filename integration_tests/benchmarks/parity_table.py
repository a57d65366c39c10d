"""Runs the parity cases on 4 virtual devices, under stock Keras and under the product."""

import contextlib
import io
import warnings
from collections import Counter

import dist_facade as dist
import keras

from ..cases import CASES
from ..harness import ON_TENSORFLOW, assert_close, seeded


def stock_scope(runtime):
    if ON_TENSORFLOW:
        import tensorflow as tf

        # With the default collectives, one crash would break every later case.
        reduction = tf.distribute.ReductionToOneDevice()
        return tf.distribute.MirroredStrategy(runtime.topology.devices, reduction).scope
    return keras.distribution.DataParallel().scope


def outcome(case, scope, expected):
    try:
        with scope(), contextlib.redirect_stdout(io.StringIO()):
            actual = seeded(case)
    except Exception:
        return "crash"
    try:
        assert_close(actual, expected)
    except AssertionError:
        return "wrong"
    return "right"


def main():
    warnings.simplefilter("ignore")
    with dist.scope("cpu", num_devices=4) as runtime:
        pass
    scopes = {"stock": stock_scope(runtime), "product": runtime.scope}
    totals = {name: Counter() for name in scopes}
    print(f"{runtime}\n{'case':36} stock  product")
    for name, case in CASES.items():
        expected = seeded(case)
        row = {who: outcome(case, scope, expected) for who, scope in scopes.items()}
        for who, result in row.items():
            totals[who][result] += 1
        print(f"{name:36} {row['stock']}  {row['product']}", flush=True)
    for who, counts in totals.items():
        print(f"{who}: {counts['right']} right, {counts['wrong']} wrong, {counts['crash']} crash")


if __name__ == "__main__":
    main()
