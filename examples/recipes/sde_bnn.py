"""The SDE-BNN (Xu et al. 2022) on MNIST, and on CIFAR-10 with its corrupted test sets."""

import functools

import keras

import tfp_bdl as bdl
from examples.recipes import arrays, comparing, flags, running, sources

MNIST = {"blocks": [1], "filters": 32, "drift": [1, 64, 1]}
CIFAR = {"blocks": [2, 2, 2], "filters": 64, "drift": [2, 128, 2]}
CALIBRATION_BINS = 10
CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "frosted_glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic", "pixelate", "jpeg_compression"),
)
PUBLISHED = {  # The error and the calibration error, in percent.
    "mnist": {"standard": (0.70, 0.63), "stl": (0.90, 0.78), "ode": (1.10, 1.11)},
    "cifar10": {"standard": (10.16, 7.19), "stl": (10.90, 7.97), "ode": (11.70, 8.71)},
}


def parse(argv):
    parser = flags.make_parser(__doc__, dataset="mnist")
    add = parser.add_argument
    add("--blocks", type=int, nargs="+", help="at each scale")
    add("--num-steps", type=int, default=20, help="of the solver")
    add("--sigma", type=float, default=0.1)
    add("--kl-weight", type=float, default=2e-3)
    add("--kl-estimator", choices=("standard", "stl"), default="standard")
    add("--gradient", choices=("backprop", "adjoint", "reversible"), default="backprop")
    add("--num-draws", type=int, default=10)
    add("--severities", type=int, nargs="+", choices=range(1, 6), default=[], help="of CIFAR-10-C")
    add("--corruptions", nargs="+", choices=CORRUPTIONS, default=CORRUPTIONS, metavar="NAME")
    args = flags.parse(parser, argv)
    if args.severities and args.dataset != "cifar10":
        parser.error("--severities needs --dataset cifar10")
    return flags.filled(args, batch_size=128, **(MNIST if is_mnist(args) else CIFAR))


def is_mnist(args):
    return "mnist" in args.dataset


def make_model(run, *, has_noise):
    args, names = run.args, ("drift", "num_steps", "kl_weight", "kl_estimator", "gradient")
    return bdl.layers.sde_classifier(
        run.data.shape,
        run.data.num_classes,
        num_data=run.num_data,
        blocks=_first(args.blocks, args.max_blocks or sum(args.blocks)),
        filters=run.size.filters(args.filters),
        sigma=args.sigma if has_noise else 0.0,
        head="mean_field" if has_noise else "dense",
        **{name: getattr(args, name) for name in names},
    )


def train(run, *, has_noise):
    # In a short run the authors' 0.999 would leave the average near the first weights.
    momentum = min(0.999, max(0.0, 1 - 10 / run.steps))
    with run.scope():
        rate = run.args.learning_rate
        optimizer = keras.optimizers.Adam(rate, use_ema=True, ema_momentum=momentum)
        run.compile(make_model(run, has_noise=has_noise), optimizer)
    run.fit()
    return run.save_draws(run.args.num_draws if has_noise else 1)


def score(posterior, batches, *, verbose):
    """As `evaluate`, but with the authors' bins for the calibration error."""
    x, y = arrays.gather(batches)
    prediction = posterior.predict(x, verbose=verbose)
    return {
        "nll": bdl.metrics.nll(prediction, y),
        "accuracy": bdl.metrics.accuracy(prediction, y),
        "ece": bdl.metrics.calibration_error(prediction, y, CALIBRATION_BINS),
        "brier": bdl.metrics.brier_score(prediction, y),
    }


def make_recipe(args):
    epochs, rate = (100, 1e-3) if is_mnist(args) else (300, 7e-4)
    figures = PUBLISHED.get(sources.original_of(args.dataset), {})
    published = {
        key: f"error {error:.2f}%, calibration error {ece:.2f}%"
        for key, (error, ece) in figures.items()
    }
    methods = [
        running.Method(name, functools.partial(train, has_noise=noisy), rate, published.get(key))
        for name, noisy, key in (("SDE-BNN", True, args.kl_estimator), ("no-noise", False, "ode"))
    ]
    corrupted = [f"cifar10_corrupted/{c}_{s}" for s in args.severities for c in args.corruptions]
    return running.Recipe(methods, epochs, least_epochs=2, score=score, other_sets=tuple(corrupted))


def main(argv=None):
    args = parse(argv)
    return comparing.main(make_recipe(args), args)


def _first(blocks, count):
    return [max(0, min(here, count - sum(blocks[:scale]))) for scale, here in enumerate(blocks)]


if __name__ == "__main__":
    main()
