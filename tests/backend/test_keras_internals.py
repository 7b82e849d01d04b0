"""A failure here means that a private part of Keras has moved."""

import ast
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfp_bdl as bdl
from tests import methods, problems
from tfp_bdl._backend import compiling
from tfp_bdl._keras import datasets, fitting, keras_internals


def test_the_compiled_loss_weights_and_the_learning_rates_source():
    model, schedule = problems.dense(), keras.optimizers.schedules.CosineDecay(0.1, 10)
    model.compile(keras.optimizers.SGD(schedule), "mse", loss_weights=2.0)
    assert keras_internals.loss_weights(model) == 2.0
    assert keras_internals.learning_rate_source(model.optimizer) is schedule
    (model := problems.dense()).compile("sgd")
    assert keras_internals.loss_weights(model) is None


def test_what_an_optimizers_subclass_may_use():
    optimizer, variables = keras.optimizers.SGD(), problems.dense().weights
    optimizer.build(variables)
    assert optimizer._get_variable_index(variables[1].value) == 1
    assert optimizer._trainable_variables[1] is variables[1]


def test_keras_reads_which_way_our_metrics_improve():
    model, loss = problems.dense(1), bdl.likelihoods.Normal(1.0)
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=loss.metrics())
    stopping = keras.callbacks.EarlyStopping("rmse")
    model.fit(np.ones((2, 4)), np.ones(2), callbacks=[stopping], verbose=0)
    assert stopping.monitor_op(0, 1)


def test_two_configs_can_share_a_layer():
    shared = keras.layers.Dense(1)
    with keras_internals.sharing_objects():
        configs = [keras.layers.TimeDistributed(shared).get_config() for _ in "ab"]
    with keras_internals.sharing_objects():
        first, second = map(keras.layers.TimeDistributed.from_config, configs)
    assert first.layer is second.layer is not shared


def test_a_private_name_that_has_moved_breaks_only_its_feature(monkeypatch):
    """tests/test_layout.py checks that no other file imports from `keras.src`."""
    imports = [n for n in ast.parse(inspect.getsource(keras_internals)).body if hasattr(n, "names")]
    assert imports
    assert not [node for node in imports if "keras.src" in ast.unparse(node)]
    monkeypatch.delattr("keras.src.saving.serialization_lib.ObjectSharingScope")
    model = problems.dense(1, inputs=1)
    model.compile("sgd", bdl.likelihoods.Normal(1.0))
    model.train_on_batch(np.ones((1, 1)), np.ones(1))
    with pytest.raises(AttributeError, match="ObjectSharingScope"):
        keras_internals.sharing_objects()


def test_layers_are_found_inside_nested_models():
    inner = problems.dense()
    assert inner.layers[0] in keras_internals.all_layers(keras.Sequential([inner]))


def test_marks_on_tensors():
    assert keras_internals.is_probability(keras.activations.softmax(tf.ones((1, 2))))
    embedded = keras.layers.Embedding(2, 1, mask_zero=True)(np.array([[1, 0]]))
    assert keras_internals.mask_of(embedded).numpy().tolist() == [[True, False]]
    keras_internals.set_mask(copy := tf.identity(embedded), keras_internals.mask_of(embedded))
    assert keras.layers.Identity()(copy)._keras_mask is keras_internals.mask_of(embedded)


def test_a_functional_models_layers_can_be_replaced():
    inputs = keras.Input((1,))
    model, x = keras.Model(inputs, keras.layers.Rescaling(2)(inputs)), np.ones((1, 1), "float32")

    def replace(layer):
        return keras.layers.Rescaling(5) if isinstance(layer, keras.layers.Rescaling) else layer

    assert keras_internals.run_graph(model, keras.ops.array(x), replace) == 5
    copy = keras_internals.shallow_copy(model, lambda old: None if old is model else replace(old))
    assert copy(x) == keras_internals.shallow_copy(copy)(x) == 5
    assert model(x) == 2


def test_a_fit_can_be_moved_to_an_epoch():
    model = problems.dense()
    model.compile("sgd", "mse")
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: keras_internals.set_initial_epoch(model, 2)
    )
    data = tf.data.Dataset.from_tensors((np.ones((1, 4)), np.ones(1)))
    assert problems.fit(model, data, callbacks=[callback], epochs=3, initial_epoch=1).epoch == [2]


def test_the_peek_can_be_replaced():
    """Keras's own fails on a batch that splits unevenly."""
    with methods.mirrored(2).scope():
        model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile("sgd", "mse")
    source = tf.data.Dataset.from_tensors((np.ones((3, 4)), np.zeros(3)))
    data = methods.mirrored(2).experimental_distribute_dataset(source.unbatch().batch(3))
    fitting.replace_peek(model, lambda d: fitting.build_for(model, d.element_spec))
    assert problems.fit(model, data).history == {"loss": [0]}
    assert len(datasets.sources_of(data)) == 1


def test_a_trace_can_tell_that_xla_will_compile_it():
    answers = [tf.function(compiling.is_in_xla, jit_compile=xla)() for xla in (True, False)]
    assert answers == [True, False]


def test_frozen_weights_are_told_from_those_that_were_never_trainable():
    layer = keras.layers.BatchNormalization(trainable=False)
    layer.build((None, 1))
    assert [v.name for v in keras_internals.created_trainable(layer)] == ["gamma", "beta"]


def test_a_layer_can_tell_its_forward_pass_and_read_a_variable_unrounded():
    passes, types = [], []

    class Spy(keras.layers.Dense):
        def call(self, inputs):
            passes.append(keras_internals.notes_of_pass())
            with keras_internals.without_autocast():
                types.append(self.bias.value.dtype.name)
            return inputs

    model = keras.Sequential([keras.Input((1,)), *(Spy(1, dtype="mixed_float16") for _ in "ab")])
    model(np.ones((1, 1))), model(np.ones((1, 1)))
    assert passes[0] is passes[1] is not passes[2]
    assert types == ["float32"] * 4


def test_a_variable_keeps_its_own_dtype_without_autocast():
    variable = keras.Variable(np.ones(1), dtype="float64")
    with keras_internals.without_autocast():
        assert variable.dtype == "float64"
