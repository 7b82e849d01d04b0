"""`--minutes`: times a few steps, and chooses the largest run that fits in about that time."""

import dataclasses
import tempfile
import time
from pathlib import Path

import keras

from examples.recipes import flags, running

# The network's width and the images' side, as shares of the published ones.
SIZES = ((1 / 8, 1 / 2), (1 / 4, 1 / 2), (1 / 4, 1), (1 / 2, 1), (1, 1))
_COST_OF_NEXT_SIZE = 4
_COST_OF_PREDICTING = 1 / 3  # As a share of a training step.
_SHARE_FOR_SCORING = 0.2
_FEWEST_CALLS_PER_EPOCH = 4


@dataclasses.dataclass(frozen=True)
class Cost:
    step: float  # In seconds.
    fixed: float  # The seconds that a run takes besides its steps, mostly to compile.
    draws: int


def scaled(experiment, args):
    """Fills in the sizes that were left out. They are stored, so that a resumed run has them."""
    path, clock = args.output / "plan.json", time.perf_counter()
    if (stored := running.read_json(path)) and stored["minutes"] != args.minutes:
        raise SystemExit(f"{args.output} has a run of {stored['minutes']:g} minutes. Use another.")
    if stored:
        return flags.filled(args, **stored)
    recipe = experiment.recipe
    recipe = dataclasses.replace(recipe, least_epochs=args.epochs or recipe.least_epochs)
    side = experiment.open(args.dataset, side=args.image_size).shape[0]
    tuned = sum(not method.tuned_as for method in recipe.methods)
    runs = len(recipe.methods) * args.seeds + tuned * (args.tune or 0)
    plan = None
    for width, share in SIZES:
        sized = flags.filled(args, width=width, image_size=round(side * share))
        if plan and (plan["width"], plan["image_size"]) == (sized.width, sized.image_size):
            continue
        cost, full = measure(experiment, sized), running.Run(experiment, sized)
        each = (60 * args.minutes - (time.perf_counter() - clock)) / runs
        seconds = max(each - cost.fixed, each / 2)  # Better late than untrained.
        plan = {"minutes": args.minutes, "width": sized.width, "image_size": sized.image_size}
        plan |= lengths(recipe, full, cost, seconds)
        if seconds < _COST_OF_NEXT_SIZE * recipe.least_epochs * full.steps_per_epoch * cost.step:
            break
    if cost.fixed > each / 2:
        print(f"This will overrun: compiling alone takes {runs * cost.fixed / 60:.1f} minutes.")
    args = flags.filled(args, **plan)
    running.write_json(path, {name: getattr(args, name) for name in plan})
    return args


def lengths(recipe, full, cost, seconds):
    """How much of the run `full` fits in `seconds`. Epochs are cut first, and then examples."""
    args, multiple = full.args, recipe.epoch_multiple
    per_test_batch = cost.draws * _COST_OF_PREDICTING * cost.step * (1 + len(recipe.other_sets))
    test_batches = max(1, int(_SHARE_FOR_SCORING * seconds / per_test_batch))
    steps = int((1 - _SHARE_FOR_SCORING) * seconds / cost.step)
    fewest = _FEWEST_CALLS_PER_EPOCH * args.steps_per_execution
    fewest = full.steps_per_epoch if args.train_examples else fewest
    per_epoch = min(full.steps_per_epoch, max(fewest, steps // recipe.least_epochs))
    epochs = min(args.epochs, max(multiple, steps // per_epoch // multiple * multiple))
    examples = per_epoch * args.batch_size if per_epoch < full.steps_per_epoch else None
    return {"epochs": epochs, "train_examples": examples, "test_batches": test_batches}


def measure(experiment, args):
    """Runs the paper's own method for a few short epochs."""
    recipe, clock, timer = experiment.recipe, time.perf_counter(), _EpochTimer()
    with tempfile.TemporaryDirectory() as folder:
        changes = {
            "output": Path(folder),
            "epochs": 4 * recipe.epoch_multiple,
            "steps_per_epoch": _FEWEST_CALLS_PER_EPOCH * args.steps_per_execution,
        }
        run = running.Run(experiment, flags.replaced(args, test_batches=1, verbose=0, **changes))
        run.callbacks.append(timer)
        draws = run.train_and_score(recipe.methods[0])["draws"]
    step = min(timer.seconds) / run.steps_per_epoch
    return Cost(step, time.perf_counter() - clock - step * run.steps, draws)


class _EpochTimer(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.seconds = []

    def on_epoch_begin(self, epoch, logs=None):
        self._clock = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds.append(time.perf_counter() - self._clock)
