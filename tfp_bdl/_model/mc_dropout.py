"""A model's copy with fixed dropout masks, as for Monte Carlo dropout (Gal & Ghahramani 2016)."""

from typing import Literal, TypeAlias

import keras

from tfp_bdl._backend import keras_internals
from tfp_bdl._base.warning import warn
from tfp_bdl._model import inner_dropout
from tfp_bdl._model.held_dropout import KNOWN, HeldDropout

# Which dropout acts in inference. True is that of Dropout layers alone; stores hold such draws.
Scope: TypeAlias = bool | Literal["all"]


def substituted(model: keras.Layer, scope: Scope) -> tuple[keras.Layer, list[HeldDropout]]:
    """A copy with `HeldDropout` for each dropout layer, at any depth. It shares the variables.

    The list has those inside recurrent and attention layers, which are not among its layers.
    """
    attention = filter(inner_dropout.attends_with_dropout, keras_internals.all_layers(model))
    of_scores = {inner for each in attention for inner in keras_internals.all_layers(each)}

    def replacement(old: keras.Layer) -> keras.Layer | None:
        if not _drops(old):
            return None
        is_of_scores = scope == "all" and old in of_scores
        return inner_dropout.held_for_scores(old) if is_of_scores else HeldDropout(old)

    copy = keras_internals.shallow_copy(model, replacement)
    layers = [e for e in keras_internals.all_layers(copy) if e.built and inner_dropout.can_hold(e)]
    # Under the scope True, holding these would change the draws that stores hold.
    return copy, [] if scope is True else list(map(inner_dropout.hold, layers))


def scope_of(model: keras.Layer, *, is_asked_for: bool) -> Scope:
    """Refuses a model with nothing to substitute. Dropout that is left out must be asked for."""
    found = keras_internals.all_layers(model)
    holders = list(filter(inner_dropout.can_hold, found))
    held = {inner for each in holders for inner in keras_internals.all_layers(each)}
    missed = [layer.name for layer in found if layer not in held and _drops_in_its_own_way(layer)]
    left_out = (
        f"The dropout of {missed} is no part of the draws: only that of Keras's own layers is, and "
        "a cell's only if a recurrent layer runs it directly."
    )
    has_inner = bool(holders) or any(map(inner_dropout.attends_with_dropout, found))
    if not has_inner and not any(map(_drops, found)):
        raise ValueError(
            "`model` must have a variational layer or Keras's dropout to draw from. For a member "
            "of an ensemble, pass `num_draws=1`. "
            + (left_out if missed else "Received: a deterministic model")
        )
    if missed and not is_asked_for:
        raise ValueError(f"{left_out} Use those layers, or pass `dropout=True` to go without it.")
    if missed:
        warn(left_out)
    return "all" if has_inner else True


def _drops(layer: keras.Layer) -> bool:
    return type(layer) in KNOWN and layer.rate > 0


def _drops_in_its_own_way(layer: keras.Layer) -> bool:
    is_subclass = isinstance(layer, KNOWN) and type(layer) not in KNOWN
    return is_subclass or inner_dropout.drops(layer)
