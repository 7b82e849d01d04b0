import keras
import numpy as np
import pytest

from tfp_bdl._data import ENCODED, Schema, read_table
from tfp_bdl._tables.features import Features


def features_of(values, bins):
    table = {"x": values}
    schema = Schema.of(read_table(table), is_array=False, for_default_network=True)
    matrix = schema.read(table)[ENCODED]
    features = Features.of(schema, matrix, bins)
    return features, keras.ops.convert_to_numpy(features(keras.ops.array(matrix))) + features.means


def test_normal_weights_on_the_tents_give_a_brownian_bridge_of_evenly_spaced_values():
    rank = np.linspace(0, 1, 17)
    even = features_of(rank, bins=16)[1][:, 3:]
    bridge = 4 * (np.minimum.outer(rank, rank) - np.outer(rank, rank))
    np.testing.assert_allclose(even @ even.T, bridge, atol=0.04)


def test_only_a_number_beyond_the_training_range_has_a_distance():
    features, found = features_of(np.linspace(-1, 1, 9), bins=4)
    assert found[:, 2].max() < 1e-5
    later = features.schema.read({"x": [-3, 0.9, 2, 3]})[ENCODED]
    distances = keras.ops.convert_to_numpy(features(keras.ops.array(later)))[:, 2]
    assert distances[1] == 0 < distances[2] < distances[3] == pytest.approx(distances[0])


def test_a_column_that_is_mostly_one_value_spends_its_bins_on_the_others():
    values = np.r_[np.zeros(900), np.random.default_rng(0).lognormal(8, 1, 100)]
    features, found = features_of(values, bins=16)
    assert len(features.tents) >= 14
    assert np.abs(found).max() < 6
