"""Another solver for a trained model."""

from types import EllipsisType
from typing import Any

import keras

from tfp_bdl._backend import keras_internals
from tfp_bdl._base import checks
from tfp_bdl._model.copying import copy_model
from tfp_bdl.layers._sde.layer import SDEBNN


def with_solver(
    model: keras.Layer,
    *,
    num_steps: int | EllipsisType = ...,
    rtol: float | EllipsisType | None = ...,
    atol: float | EllipsisType | None = ...,
    max_steps: int | EllipsisType | None = ...,
    method: str | EllipsisType | None = ...,
    gradient: str | EllipsisType = ...,
) -> keras.Layer:
    """A copy of a model whose `SDEBNN` layers solve otherwise, to trade time for accuracy.

    A setting that is left at `...` stays as it is in each layer, with one exception: giving
    `num_steps`, `rtol` or `atol` drops the old tolerances. The model, and any `Posterior` drawn
    from it, do not change.

    Args:
        model: A built model or layer that Keras can rebuild from its config.
        num_steps: The number of fixed steps.
        rtol: The relative tolerance. With this or `atol` the steps are adaptive.
        atol: The absolute tolerance. Each of the two defaults to the other.
        max_steps: How many adaptive steps may be tried; None is 4,096.
        method: `"euler"`, `"shark"` or `"reversible_heun"`; None is `SDEBNN`'s default.
        gradient: `"backprop"`, `"adjoint"` or `"reversible"`.

    Returns:
        The copy, with the model's weights. If the model is compiled, so is the copy: with its loss,
            but not its optimizer or metrics.

    Raises:
        ValueError: If the model has no `SDEBNN` layer or cannot be rebuilt, or the settings
            conflict, as Euler's method and a tolerance do.
    """
    given: dict[str, Any] = {
        "num_steps": num_steps,
        "rtol": rtol,
        "atol": atol,
        "max_steps": max_steps,
    }
    given |= {"method": method, "gradient": gradient}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not ...}
    if not isinstance(model, keras.Layer) or not model.built or not _blocks(model):
        raise ValueError(checks.message("model", "a built model with an SDEBNN layer", model))
    if settings.keys() & {"num_steps", "rtol", "atol"}:
        settings = {"rtol": None, "atol": None} | settings
    copy = _copy(model)
    for layer in _blocks(copy):
        layer._set_solver(**dict(layer._solver) | settings)  # noqa: SLF001
    if getattr(model, "compiled", False):
        weights = keras_internals.loss_weights(model)
        copy.compile(None, model.loss, loss_weights=weights, jit_compile=model.jit_compile)
    return copy


def _blocks(model: keras.Layer) -> list[SDEBNN]:
    return [layer for layer in keras_internals.all_layers(model) if isinstance(layer, SDEBNN)]


def _copy(model: keras.Layer) -> keras.Layer:
    try:
        return copy_model(model)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "`model` must be one that Keras can rebuild from its config. Otherwise build it again "
            "with the new settings, and call `new.set_weights(model.get_weights())`. "
            f"{error} "
            f"Received: model={model!r}"
        ) from error
