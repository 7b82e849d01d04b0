"""Draws of a model with variational layers or dropout: one set of weights, and a key each."""

import keras

from tfp_bdl._base import checks
from tfp_bdl._model import mc_dropout, one_draw
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._numerics import noise
from tfp_bdl.posterior._sources.source import Chain, Record, Source, Values


class RandomLayerDraws(Source):
    """The draws of `Posterior.from_model`, which share all their weights and differ in a key."""

    def __init__(self, model: keras.Model, num_draws: int, dropout: bool | None, seed: int) -> None:
        # In a variational model the other layers hold the posterior. Its Dropout is only a
        # regulariser, and so is off by default.
        is_variational = bool(one_draw.random_layers(model))
        is_asked_for = dropout is not None
        if dropout is None:
            dropout = not is_variational and num_draws > 1
        scope = mc_dropout.scope_of(model, is_asked_for=is_asked_for) if dropout else False
        if not dropout and num_draws > 1 and not is_variational:
            raise ValueError(checks.message("num_draws", "1 for a deterministic model", num_draws))
        shared = {index: variable.numpy() for index, variable in enumerate(model.weights)}
        method = "dropout" if dropout else "variational" if is_variational else "point estimate"
        chain = Chain(ModelFunction(model, dropout=scope), shared, settings={"method": method})
        stream = int(noise.make_key(seed, "draws")[1])
        keys = [(seed, (stream + index) % 2**32) for index in range(num_draws)]
        super().__init__(chain, [Record()] * num_draws, keys=keys, is_markov=False)

    def read(self, index: int) -> Values:
        return {}
