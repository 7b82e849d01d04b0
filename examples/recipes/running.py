"""One resumable run of one method, and how a recipe describes its methods."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable

import keras
import numpy as np

import tfp_bdl as bdl
from examples.recipes import devices, flags, loader, networks

_MOST_HELD_OUT = 5000


@dataclasses.dataclass(frozen=True)
class Method:
    name: str
    train: Callable  # From a `Run` to a posterior.
    learning_rate: float
    published: str | None = None
    tuned_as: str | None = None  # The method whose tuned rate this one takes.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A paper's experiment.

    Attributes:
        methods: The paper's own, and then its baselines.
        epochs: Of the full run, or a function from the steps in an epoch to that.
        least_epochs: `--minutes` drops training examples before it goes below this.
        epoch_multiple: `--minutes` chooses a multiple of this.
        score: From a posterior and a dataset to scores by name.
        other_sets: The names of more test sets.
    """

    methods: list[Method]
    epochs: int | Callable
    least_epochs: int
    epoch_multiple: int = 1
    score: Callable = bdl.Posterior.evaluate
    other_sets: tuple[str, ...] = ()


class Experiment:
    """What a recipe's runs share: the devices and the data."""

    def __init__(self, recipe, args):
        self.recipe, self.devices = recipe, devices.start(args.strategy, args.tpu)
        if args.batch_size % self.devices.replicas:
            sys.exit(f"--batch-size must be a multiple of the {self.devices.replicas} replicas.")
        usual = "mixed_bfloat16" if args.strategy == "tpu" else "float32"
        keras.config.set_dtype_policy(args.precision or usual)
        self.open = functools.cache(functools.partial(loader.open_images, data_dir=args.data_dir))


class Run:
    """With `validates`, the last training images are held out, and scored instead of the test set.

    Attributes:
        notes: What the method adds to its result, besides the scores.
        callbacks: They come before the method's own in `fit`.
    """

    def __init__(self, experiment, args, *, validates=False):
        self._recipe, self.scope = experiment.recipe, experiment.devices.scope
        self.size = networks.Size(args.width or 1.0, args.max_blocks)
        self.data = experiment.open(args.dataset, side=args.image_size)
        available = self.data.num_data
        held_out = min(_MOST_HELD_OUT, max(1, available // 10)) if validates else 0
        self.num_data = min(args.train_examples or available, available - held_out)
        if self.num_data < available:
            self.data = self.data.subset(self.num_data, held_out=held_out)
        # Opened now, so that a missing one is reported before the training and not after.
        others = () if validates else self._recipe.other_sets
        self._test_sets = {args.dataset: self.data}
        self._test_sets |= {name: experiment.open(name, side=args.image_size) for name in others}

        whole = self.num_data // args.batch_size
        steps = min(args.steps_per_epoch or whole, whole)
        self.steps_per_epoch = steps - steps % args.steps_per_execution
        if not self.steps_per_epoch:
            sys.exit("An epoch must hold --steps-per-execution batches of --batch-size.")
        epochs = self._recipe.epochs
        epochs = epochs(self.steps_per_epoch) if callable(epochs) else epochs
        self.args = flags.filled(args, epochs=epochs)
        self.steps = self.args.epochs * self.steps_per_epoch
        self.backup = bdl.callbacks.BackupAndRestore(args.output / "backup")
        self.notes, self.callbacks = {}, []

    def train_and_score(self, method):
        """Scores on every worker, so that none leaves before the others are done."""
        args = self.args = flags.filled(self.args, learning_rate=method.learning_rate)
        keras.utils.set_random_seed(args.seed)
        self.posterior = method.train(self)
        scores = {
            name: self._recipe.score(
                self.posterior,
                images.test(args.batch_size, args.test_batches),
                verbose=int(args.verbose == 1),
            )
            for name, images in self._test_sets.items()
        }
        if bdl.distribute.is_chief(self.model):
            write_json(args.output / "scores.json", scores)
        return {"scores": scores, "draws": len(self.posterior), **self.notes}

    def one_pass(self, *, augments=True):
        """The same images, wherever the run has resumed."""
        return self.data.one_pass(self.args.batch_size, seed=self.args.seed, augments=augments)

    def compile(self, model, optimizer):
        """Call it in the run's `scope`."""
        likelihood, steps = bdl.likelihoods.Categorical(), self.args.steps_per_execution
        model.compile(
            optimizer, likelihood, metrics=likelihood.metrics(), steps_per_execution=steps
        )
        self.model = bdl.distribute.prepare(model)

    def fit(self, *callbacks, augments=True):
        args = self.args
        order = {"seed": args.seed, "initial_epoch": self.backup.initial_epoch}
        self.model.fit(
            self.data.train(args.batch_size, self.steps_per_epoch, augments=augments, **order),
            epochs=args.epochs,
            steps_per_epoch=self.steps_per_epoch,
            callbacks=[*self.callbacks, *callbacks, self.backup],
            shuffle=False,
            verbose=args.verbose,
        )
        if not all(np.isfinite(weights).all() for weights in self.model.get_weights()):
            raise FloatingPointError("Training diverged. Try a lower --learning-rate.")

    def save_draws(self, num_draws):
        """The trained model's posterior, which the chief also writes to `samples`."""
        posterior = bdl.Posterior.from_model(self.model, num_draws=num_draws, seed=self.args.seed)
        if bdl.distribute.is_chief(self.model):
            posterior.save(self.args.output / "samples", overwrite=True)
        return posterior


def write_json(path, value):
    """A kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(value, indent=1))
    partial.replace(path)


def read_json(path):
    return json.loads(path.read_text()) if path.exists() else None
