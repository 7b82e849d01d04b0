"""A chain knows that its examples had weights, whatever kind of data brought them."""

import itertools

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems
from tests.methods import SIZE, X, Y

WEIGHTS = np.full(SIZE, 3, "float32")


class Indexed(keras.utils.PyDataset):
    def __init__(self, batch):
        super().__init__()
        self.batch = batch

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.batch


def generated(batch):
    yield from itertools.repeat(batch)


def mapped(batch):
    plain = bdl.batches(X, Y, batch_size=SIZE)
    return plain.map(lambda x, y: (x, y, *batch[2:]))


@pytest.mark.parametrize("feed", [Indexed, generated, mapped])
def test_its_temperature_is_not_measured_without_them(feed):
    def run(*batch):
        collector = bdl.callbacks.SampleCollector()
        problems.fit(model, feed(batch), steps_per_epoch=1, callbacks=[collector])
        return collector.posterior

    model = methods.compiled(bdl.optimizers.SGLD(0.01, num_data=SIZE))
    weighted, measure = run(X, Y, WEIGHTS), bdl.diagnostics.configurational_temperature
    with pytest.raises(ValueError, match="had class or sample weights"):
        measure(weighted, X, Y)
    summary = bdl.diagnostics.summary(weighted, X, training_data=(X, Y))
    assert any("class or sample weights" in reason for reason in summary.unchecked)
    if feed is Indexed:
        assert measure(weighted, X, Y, sample_weight=WEIGHTS) > 0
        assert measure(run(X, Y), X, Y) > 0
