"""What can be seen and done of a running `fit` on JAX. `on_tensorflow` documents each name."""

import contextlib
import functools
import itertools
import signal
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import jax
import keras

from tfp_bdl._backend.on_jax import autodiff, compiling, replicas
from tfp_bdl._base import Nest, Tensor, warn
from tfp_bdl._graph import graphs, programs
from tfp_bdl._keras import datasets, keras_internals, probes
from tfp_bdl._keras.probes import FitCall, LostProbeError
from tfp_bdl._keras.stateless import Applied, Substitution, apply, has_users_layer

_PURGE = "_purge_model_variables"
_WEIGHTS = ("trainable_variables", "non_trainable_variables")
# The parts of each function's state. Validation and callbacks run the last two inside `fit`.
_PARTS = {
    "train_function": (*_WEIGHTS, "optimizer_variables", "metrics_variables"),
    "test_function": (*_WEIGHTS, "metrics_variables"),
    "predict_function": _WEIGHTS,
}
_HOOK = "_aggregate_additional_loss"

_inputs: weakref.WeakKeyDictionary[keras.Model, Nest] = weakref.WeakKeyDictionary()


def training_batch() -> Tensor | None:
    return probes.rows_of(probes.step_data())


def batch_of_any_step() -> Tensor | None:
    """Callers read only the batch's length, which is static in a trace."""
    return training_batch()


def is_in_train_step() -> bool:
    return probes.step_data() is not None


def is_in_trace_of_step(tensor: Tensor) -> bool:
    batch = jax.tree.leaves(probes.step_data(probes.STEPS))
    return bool(batch) and autodiff.trace_of(tensor) is autodiff.trace_of(batch[0])


def fit_of_step() -> FitCall | None:
    return probes.running_fit()


def variables_of_step(
    model: keras.Model, arguments: Sequence[Any]
) -> contextlib.AbstractContextManager[Any]:
    """The step is given their values as its state. What the scope assigns is dropped."""
    state, _ = arguments
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    variables = list(itertools.chain(*groups, model.metrics_variables))
    return Substitution(variables, list(itertools.chain(*state)))


def can_assign(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) or keras_internals.is_stateless()


def may_have_shards(model: keras.Model) -> bool:
    """The distribution says whether it has, and `batched.count_parts` counts them."""
    return False


def start_alike(variables: Sequence[keras.Variable]) -> None:
    """JAX compares the processes' initial values, except those that Keras makes on the devices.

    It makes large variables there, and each process then draws from its own seed.
    """
    spread = [variable for variable in variables if _spans_processes(variable)]
    workers = replicas.Workers(None)
    if spread and not workers.are_several:
        raise ValueError(
            "The model was made under a distribution over several processes, so it must be "
            "trained under that too. Call `keras.distribution.set_distribution`, or `fit` inside "
            "the distribution's `scope`."
        )
    whole = list(filter(_is_whole_here, spread))
    sums = workers.gather([zlib.crc32(variable.numpy().tobytes()) for variable in whole])
    workers.copy_from_chief(v for v, *each in zip(whole, *sums, strict=True) if len(set(each)) > 1)


def require_whole(variables: Sequence[keras.Variable]) -> None:
    if split := [v.path for v in variables if _spans_processes(v) and not _is_whole_here(v)]:
        raise NotImplementedError(
            "Each process must hold a whole copy of the weights, to check and store them, but "
            f"{split[0]!r} is split among processes. Use `keras.distribution.DataParallel`, or "
            "keep the model axis of `ModelParallel` within a process."
        )


@contextlib.contextmanager
def assigning_alone(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """To a variable that spans processes, all must otherwise assign one value, at one time."""
    require_whole(variables)
    spread = [(v, v._layout, v._value.sharding) for v in variables if _spans_processes(v)]
    for variable, _, _ in spread:
        variable._layout, variable._value = None, jax.numpy.asarray(variable.numpy())
    try:
        with replicas.locally():
            yield
    finally:
        for variable, layout, sharding in spread:
            value = variable.numpy()
            variable._value = jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
            variable._layout = layout


def protect_weights(model: keras.Model) -> None:
    """Keeps the weights through an error or Ctrl-C in `fit`.

    Keras empties the variables and donates their buffers to the compiled step. However `fit` ends,
    it refills them from `model._jax_state`. But it writes that only some time after a step, so in
    between the weights would be lost. Here `_jax_state` is written before the variables are
    emptied, and again before Ctrl-C can interrupt a step whose buffers have been donated.
    """
    if not all(hasattr(keras.Model, method) for method in (_PURGE, "_get_jax_state")):
        raise LostProbeError("where `fit` empties the variables")
    vars(model)[_PURGE] = functools.partial(_purge, model)


def reshuffle(fit: FitCall, seed_of_pass: Callable[[], int]) -> None:
    """Keras 3.16 seeds each pass with its number in this `fit`, so every `fit` has one order."""
    iterator, model = fit.epoch_iterator, fit.model
    if not hasattr(iterator, "_get_iterator"):
        raise LostProbeError("where `fit` starts a pass over the data")
    start_pass = iterator._get_iterator

    def start_seeded_pass() -> Any:
        _refill(model)
        iterator.data_adapter._epoch = seed_of_pass()
        return start_pass()

    iterator._get_iterator = start_seeded_pass


def while_scoring(action: Callable[[], None]) -> None:
    """Regularizers run before `compute_loss` here, which then calls a hook on each penalty."""
    if (found := probes.locals_of("compute_loss_and_updates", "self", "x")) is None:
        return
    model, x = found
    if not hasattr(type(model), _HOOK):
        raise LostProbeError("where `compute_loss` adds the penalties")
    hook = vars(model).get(_HOOK)
    if (
        not isinstance(hook, _PendingActions) or hook.x is not x
    ):  # A pass that dropped its penalties.
        hook = vars(model)[_HOOK] = _PendingActions(model, x)
    hook.actions.append(action)


def is_probability(outputs: Any) -> bool:
    """A model that Keras is scoring is traced anew, so it is refused before `fit` empties it.

    The outputs have no history in the pass that builds the loss.
    """
    if not isinstance(outputs, jax.core.Tracer):
        return keras_internals.is_probability(outputs)
    model, x, heads = probes.locals_of("_compute_loss", "self", "x", "y_pred") or (None,) * 3
    places = [i for i, head in enumerate(keras.tree.flatten(heads)) if head is outputs]
    if not places:
        return autodiff.is_probability(outputs)
    program = graphs.Program(lambda: keras.tree.flatten(_call(model, x).outputs), [])
    return places[0] < len(program.outputs) and programs.is_probability(program.outputs[places[0]])


def mask_in_metric(outputs: Any) -> Tensor | None:
    """A training step loses the masks as it takes the gradient, so they are computed anew.

    The compiler drops the rest of that pass.
    """
    mask = keras_internals.mask_of(outputs)
    if mask is not None or len(getattr(outputs, "shape", ())) < 3:
        return mask
    if (found := probes.locals_of("train_step", "self", "x", "y_pred", *_WEIGHTS)) is None:
        return None
    model, x, heads, trainable, others = found
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    again = apply(model, variables, [*trainable, *others], lambda copy: copy(x, training=False))
    pairs = zip(keras.tree.flatten(heads), keras.tree.flatten(again.outputs), strict=False)
    return next((keras_internals.mask_of(new) for old, new in pairs if old is outputs), None)


def build(model: keras.Model, fit: FitCall) -> None:
    """Nothing to do: `fit` makes all the variables before its first hook."""


def output_specs(model: keras.Model, fit: FitCall) -> Nest:
    with datasets.keeping_position(fit.x):
        batch = fit.ask_adapter(lambda adapter: next(iter(adapter.get_jax_iterator())))
    x = keras.utils.unpack_x_y_sample_weight(batch)[0]
    if model.run_eagerly:
        return _call(model, x).outputs
    return jax.eval_shape(lambda x: _call(model, x).outputs, x)


def note_step() -> None:
    if (found := probes.locals_of("train_step", "self", "x")) is not None:
        _inputs[found[0]] = compiling.batch_specs(found[1])


def has_added_loss(model: keras.Model) -> bool:
    """A step leaves no such loss behind, so the model is traced anew on its inputs."""
    if model not in _inputs or must_run_eagerly(model):
        return False
    return bool(
        jax.eval_shape(lambda x: _call(model, x, training=True).added_losses, _inputs[model])
    )


def refill_variables(fit: FitCall) -> None:
    """`fit` empties the variables before a step, and leaves them so if tracing that raises."""
    model = fit.local("self")
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = fit.local("state") or ()
    for variables, values in zip((*groups, model.metrics_variables), state, strict=False):
        for variable, value in zip(variables, values, strict=True):
            if variable._value is None and not value.is_deleted():
                variable.assign(value)


def must_run_eagerly(model: keras.Layer) -> bool:
    """A layer that says it cannot compile is believed, since a trace would freeze NumPy's noise."""
    layers = keras_internals.all_layers(model)
    can_trace = all(layer.supports_jit or keras_internals.is_image_layer(layer) for layer in layers)
    return bool(getattr(model, "run_eagerly", False)) or not can_trace


def allow_compiling(model: keras.Model) -> None:
    for layer in filter(keras_internals.is_image_layer, keras_internals.all_layers(model)):
        keras_internals.make_crop_traceable(layer)
        layer.supports_jit = True
    if others := [each.name for each in keras_internals.all_layers(model) if not each.supports_jit]:
        warn(
            f"JAX cannot compile the layers {others}, so every step runs eagerly, and is many "
            "times slower. Apply them to the data instead, outside the model."
        )


def compile_steps(model: keras.Model) -> None:
    """Keras does not record whether `jit_compile=False` was the user's choice or its own.

    So a model with the user's own code, which may be the reason for that choice, is left alone.
    """
    layers = keras_internals.all_layers(model)
    if all(layer.supports_jit for layer in layers) or must_run_eagerly(model):
        return
    # Keras reads the variables' layouts to compile for several devices.
    is_busy = keras.distribution.distribution() and any(
        map(keras_internals.is_emptied, model.weights)
    )
    if is_busy or has_users_layer(model):
        return
    allow_compiling(model)
    model.jit_compile = True
    model.test_function = model.predict_function = None
    model.make_train_function(force=True)


class _PendingActions:
    """Replaces the model's hook until its first call, and runs `actions` in the pass on `x`."""

    def __init__(self, model: keras.Model, x: Nest) -> None:
        self._model, self.x, self.actions = model, x, list[Callable[[], None]]()

    def __call__(self, loss: Tensor) -> Tensor:
        del vars(self._model)[_HOOK]
        found = probes.locals_of("compute_loss_and_updates", "x")
        for action in self.actions if found is not None and found[0] is self.x else ():
            action()
        return getattr(self._model, _HOOK)(loss)


def _spans_processes(variable: keras.Variable) -> bool:
    value = variable._value
    is_array = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_array and not value.is_fully_addressable


def _is_whole_here(variable: keras.Variable) -> bool:
    sharding, shape = variable._value.sharding, variable._value.shape
    own = sharding.addressable_devices_indices_map(shape).values()
    return set(map(str, own)) == set(map(str, sharding.devices_indices_map(shape).values()))


def _call(model: keras.Model, x: Nest, *, training: bool = False) -> Applied:
    """A pass on the present weights, which leaves nothing behind."""
    return apply(model, [], [], lambda copy: copy(x, training=training))


def _refill(model: keras.Model) -> None:
    """Refills the variables between two steps, as Keras does when a callback reads its model."""
    reader = keras.callbacks.Callback()
    reader.set_model(model)
    _ = reader.model


def _purge(model: keras.Model, **is_emptied: bool) -> None:
    """Keras calls it before the first step, and after each time that the variables are refilled."""
    for name, parts in _PARTS.items():
        function = getattr(model, name)
        if function is not None and not isinstance(function, _ProtectedStep):
            vars(model)[name] = _ProtectedStep(model, function, parts)
    emptied = [part for part in _PARTS["train_function"] if is_emptied.get(part)]
    _keep(model, dict(zip(emptied, model._get_jax_state(**is_emptied), strict=True)))
    getattr(type(model), _PURGE)(model, **is_emptied)


def _keep(model: keras.Model, state: dict[str, Nest]) -> None:
    vars(model).update(_jax_state=state, _jax_state_synced=False)


class _ProtectedStep:
    """One of Keras's functions from a state and an iterator to results and the new state."""

    def __init__(
        self, model: keras.Model, step: Callable[..., Any], parts: tuple[str, ...]
    ) -> None:
        self._model, self._step, self._parts = model, step, parts

    def __call__(self, state: Nest, iterator: Any) -> Any:
        def run() -> Any:
            results, new_state = self._step(state, iterator)
            _keep(self._model, dict(zip(self._parts, new_state, strict=True)))
            return results, new_state

        def is_donated() -> bool:
            arrays = (each for each in jax.tree.leaves(state) if isinstance(each, jax.Array))
            return any(array.is_deleted() for array in arrays)

        handler = signal.getsignal(signal.SIGINT)
        # Python runs handlers only on the main thread, so nothing interrupts another.
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            return run()
        return _DelayedSigint(handler, is_donated).during(run)


class _DelayedSigint:
    """A handler that delays Ctrl-C while `must_wait()`. In a long trace it still acts at once."""

    def __init__(self, users_handler: Callable[..., Any], must_wait: Callable[[], bool]) -> None:
        self._users_handler, self._must_wait = users_handler, must_wait
        self._held: list[FrameType | None] = []
        self._raised: BaseException | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._must_wait():
            self._held.append(frame)
            return
        try:
            self._users_handler(number, frame)
        except BaseException as error:
            self._raised = error
            self._restore()  # The signal may have cut the `finally` below short.
            raise

    def during(self, run: Callable[[], Any]) -> Any:
        try:
            signal.signal(signal.SIGINT, self)
            results = run()
        finally:
            self._restore()
            if self._held:
                self._users_handler(signal.SIGINT, self._held[0])
        # Python ignores what is raised in a finaliser, or in JAX's callback of the GC.
        if self._raised is not None:
            raise self._raised
        return results

    def _restore(self) -> None:
        current: object = signal.getsignal(signal.SIGINT)
        if current is self:  # The user's handler may have set another.
            signal.signal(signal.SIGINT, self._users_handler)
