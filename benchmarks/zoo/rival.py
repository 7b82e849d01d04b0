"""What a careful user of plain Keras gets for a given number of epochs.

The rival searches for an optimizer, a rate and a decay, keeps each network's best epoch, chooses
the length and the number of its networks, and then calibrates them. Every choice is made on the
validation rows, and the search is not counted in its cost.
"""

import dataclasses
import functools
import math
import time
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import tfp_bdl as bdl

MOST_NETWORKS = 8
_MOST_MOVES = 3
_ROWS_AT_A_TIME = 1000
_USUAL_LOG_FACTOR = 0.25


class Settings(NamedTuple):
    """`decay` is by how many powers of e the weight decay alone would shrink a weight in all."""

    optimizer: str
    rate: float
    decay: float
    epochs: int


class Network(NamedTuple):
    """A trained network's outputs, and the seconds that training it took."""

    validation: np.ndarray
    test: np.ndarray
    seconds: float


class Rival:
    """Each network is trained once, and kept in `folder`."""

    def __init__(self, problem, folder):
        self._unit, self.problem = _standardized(problem)
        self._folder, self._compiled = folder, {}
        folder.mkdir(parents=True, exist_ok=True)

    @functools.cached_property
    def settings(self):
        """The better optimizer, then its best rate, and then its best decay."""
        rest = 0 if self.problem.is_pretrained else 3, self.problem.epochs
        best = self._best([Settings("adam", 0.003, *rest), Settings("sgd", 0.05, *rest)])
        for name, factor in ("rate", 3), ("decay", 4):
            first, powers = getattr(best, name), (0, -1, 1)
            for _ in range(_MOST_MOVES):  # It goes on for as long as the best is at an end.
                by_power = {
                    power: best._replace(**{name: float(f"{first * factor**power:.2g}")})
                    for power in powers
                }
                best = self._best(by_power.values())
                power = next(power for power, each in by_power.items() if each == best)
                if not power or power not in (min(powers), max(powers)):
                    break
                powers += (power + np.sign(power).item(),)
        return best

    def scores(self, epochs_in_all, seed, part="test"):
        """The scores of the best ensemble that costs no more than that."""
        usual, ensembles = self.problem.epochs, []
        for epochs in usual, 3 * usual:
            if count := min(max(epochs_in_all, usual) // epochs, MOST_NETWORKS):
                settings = self.settings._replace(epochs=epochs)
                members = [self.network(settings, 100 * seed + i) for i in range(count)]
                ensembles += [(settings, members[:size]) for size in range(1, count + 1)]
        settings, members = min(ensembles, key=lambda each: self._validation_nll(each[1]))
        predictive = self._calibrated([each.validation for each in members])[1]
        outputs = np.array([getattr(each, part) for each in members], float)
        found = predictive(outputs).scores(getattr(self.problem, part)[1])
        found["nll"] += math.log(self._unit)
        seconds = np.mean([each.seconds for each in members])
        return found | settings._asdict() | {"networks": len(members), "seconds_of_one": seconds}

    def network(self, settings, seed):
        path = self._path(settings, seed)
        if not path.exists():
            model, seconds = self._train(settings, seed)
            np.savez(
                path,
                *model.get_weights(),
                validation=_outputs(model, self.problem.validation[0]),
                test=_outputs(model, self.problem.test[0]),
                seconds=seconds,
            )
        with np.load(path) as stored:
            return Network(*(stored[name] for name in Network._fields))

    def best_model(self):
        """The one network that the search chose."""
        model = self.problem.make()
        with np.load(self._path(self.settings, 0)) as stored:
            model.set_weights([stored[f"arr_{i}"] for i in range(len(model.weights))])
        return model

    def _path(self, settings, seed):
        return self._folder / "{}-{:g}-{:g}-{}-{}.npz".format(*settings, seed)

    def _best(self, candidates):
        return min(candidates, key=lambda each: self._validation_nll([self.network(each, 0)]))

    def _validation_nll(self, members):
        return self._calibrated([each.validation for each in members])[0]

    def _calibrated(self, outputs, usual=_USUAL_LOG_FACTOR):
        """The lowest validation NLL, and the function from outputs to the prediction with it.

        The factor's log has a normal prior of scale `usual`. Without it, a few hundred rows with no
        mistake among them would make the prediction far too sharp.
        """
        outputs, y, fits = np.array(outputs, float), self.problem.validation[1], []
        penalty = 1 / (2 * usual**2 * y.size)
        for kind in (_scale_members, _scale_their_mean) if self.problem.classifies else (Normals,):
            found = optimize.minimize_scalar(
                lambda log, kind=kind: kind(outputs, math.exp(log)).nll(y) + penalty * log**2,
                bounds=(-2, 2),
                options={"xatol": 0.01},
            )
            nll = found.fun if math.isfinite(found.fun) else math.inf
            fits.append((nll, functools.partial(kind, factor=math.exp(found.x))))
        return min(fits, key=lambda fit: fit[0])

    def _train(self, settings, seed):
        problem, clock = self.problem, time.process_time()
        keras.utils.set_random_seed(seed)
        fresh = problem.make()
        if problem.is_pretrained:
            _fit_last_layer(fresh, problem)
        if settings not in self._compiled:  # Networks with the same settings share a trace.
            self._compiled = {settings: _compile(problem, settings)}
        model, first_state = self._compiled[settings]
        values = [*(variable.numpy() for variable in fresh.variables), *first_state]
        for variable, value in zip(
            model.variables + model.optimizer.variables, values, strict=True
        ):
            variable.assign(value)
        best = [math.inf, model.get_weights()]

        def keep_the_best(epoch, logs):
            nll = self._calibrated([_outputs(model, problem.validation[0])], math.inf)[0]
            if nll < best[0]:
                best[:] = nll, model.get_weights()

        # Validating after each of some hundred short epochs would cost more than the training.
        checks = min(settings.epochs, 30)
        x, y = problem.train
        model.fit(
            _shuffled_batches(x, y, problem.batch_size, seed),
            epochs=checks,
            steps_per_epoch=_count_steps(problem, settings) // checks,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=keep_the_best)],
            shuffle=False,
            verbose=0,
        )
        model.set_weights(best[1])
        return model, time.process_time() - clock


class Classes(NamedTuple):
    log_probabilities: np.ndarray

    def nll(self, y):
        return -np.take_along_axis(self.log_probabilities, y[..., None], -1).mean()

    def scores(self, y):
        return {"nll": self.nll(y), "accuracy": np.mean(self.log_probabilities.argmax(-1) == y)}


class Normals:
    """An equal mixture of the networks' normals, each with its scale multiplied by `factor`."""

    def __init__(self, outputs, factor):
        self._means = outputs[..., 0]
        self._scales = factor * (np.logaddexp(0, outputs[..., 1]) + 1e-4)

    def nll(self, y):
        each = stats.norm.logpdf(y, self._means, self._scales)
        return math.log(len(each)) - special.logsumexp(each, 0).mean()

    def scores(self, y):
        ranks = stats.norm.cdf(y, self._means, self._scales).mean(0)
        return {"nll": self.nll(y), "coverage": np.mean(np.abs(ranks - 0.5) <= 0.45)}


def _scale_members(logits, factor):
    each = special.log_softmax(factor * logits, -1)
    return Classes(special.logsumexp(each, 0) - math.log(len(logits)))


def _scale_their_mean(logits, factor):
    return _scale_members(_scale_members(logits, 1.0).log_probabilities[None], factor)


def _normal_loss(y, outputs):
    scale = ops.softplus(outputs[..., 1]) + 1e-4
    return ops.log(scale) + ops.square((ops.reshape(y, [-1]) - outputs[..., 0]) / scale) / 2


def _compile(problem, settings):
    """A model, and the values that its optimizer's variables start from."""
    steps, model = _count_steps(problem, settings), problem.make()
    warm_up = min(steps // 10, 100)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warm_up, warmup_target=settings.rate, warmup_steps=warm_up
    )
    options = {"weight_decay": 2 * settings.decay / (settings.rate * steps), "global_clipnorm": 5.0}
    if settings.optimizer == "adam":
        optimizer = keras.optimizers.Adam(schedule, **options)
    else:
        optimizer = keras.optimizers.SGD(schedule, momentum=0.9, **options)
    optimizer.exclude_from_weight_decay([v for v in model.trainable_weights if v.ndim < 2])
    optimizer.build(model.trainable_weights)
    crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, crossentropy if problem.classifies else _normal_loss)
    return model, [variable.numpy() for variable in optimizer.variables]


def _fit_last_layer(model, problem):
    """Logistic regression on the frozen features, with the best of several penalties."""
    body = keras.Model(model.input, model.layers[-2].output)
    train, held_out = ((_outputs(body, x), y) for x, y in (problem.train, problem.validation))
    fits = [LogisticRegression(C=c, max_iter=1000).fit(*train) for c in np.logspace(-2, 1, 7)]
    best = min(fits, key=lambda fit: log_loss(held_out[1], fit.predict_proba(held_out[0])))
    model.layers[-1].set_weights([best.coef_.T, best.intercept_])


def _count_steps(problem, settings):
    return settings.epochs * (len(problem.train[1]) // problem.batch_size)


def _shuffled_batches(x, y, size, seed):
    return bdl.batches(x, y, batch_size=size, drop_remainder=True, seed=seed).repeat()


def _outputs(model, x):
    starts = range(0, len(keras.tree.flatten(x)[0]), _ROWS_AT_A_TIME)
    batches = (
        keras.tree.map_structure(lambda a, i=i: a[i : i + _ROWS_AT_A_TIME], x) for i in starts
    )
    return np.concatenate([model.predict_on_batch(batch) for batch in batches])


def _standardized(problem):
    """The targets' unit, and the problem with real targets and raw features standardised."""
    (x, y), parts = problem.train, {}
    centre, unit = (0, 1) if problem.classifies else (y.mean(), y.std())
    for name in "train", "validation", "test":
        inputs, targets = getattr(problem, name)
        inputs = (inputs - x.mean(0)) / x.std(0) if problem.is_raw else inputs
        parts[name] = inputs, targets if problem.classifies else (targets - centre) / unit
    return float(unit), dataclasses.replace(problem, **parts)
