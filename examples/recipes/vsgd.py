"""VSGD (Chen et al. 2024) on CIFAR-100: 30,000 steps, the rate halved after each third."""

import functools

import keras

import tfp_bdl as bdl
from examples.recipes import comparing, flags, networks, running

STEPS = 30_000
# The accuracy on CIFAR-100 of VSGD and of Adam: with weight decay, and without it.
PUBLISHED = {
    "vgg16": ((70.1, 66.6), (70.0, 66.8)),
    "convmixer": ((69.8, 67.0), (69.1, 66.5)),
    "resnext18": ((71.4, 69.7), (71.2, 68.2)),
}
OPTIMIZERS = {
    "VSGD": (functools.partial(bdl.optimizers.VSGD, max_variance_ratio=None), 0.01),
    "Adam": (functools.partial(keras.optimizers.Adam, epsilon=1e-8), 0.005),
}


def train(run, make_optimizer):
    args, third = run.args, -(-run.steps // 3)
    rate = keras.optimizers.schedules.ExponentialDecay(args.learning_rate, third, 0.5, True)
    with run.scope():
        model = getattr(networks, args.network)(run.data.shape, run.data.num_classes, run.size)
        run.compile(model, make_optimizer(rate, weight_decay=args.weight_decay or None))
    run.fit()
    return run.save_draws(1)


def make_recipe(args):
    accuracies = PUBLISHED[args.network][not args.weight_decay]
    methods = [
        running.Method(
            name,
            functools.partial(train, make_optimizer=make_optimizer),
            rate,
            f"error {100 - accuracy:.1f}%" if args.dataset == "cifar100" else None,
        )
        for (name, (make_optimizer, rate)), accuracy in zip(
            OPTIMIZERS.items(), accuracies, strict=True
        )
    ]
    return running.Recipe(methods, lambda per_epoch: round(STEPS / per_epoch), least_epochs=20)


def main(argv=None):
    parser = flags.make_parser(__doc__, dataset="cifar100")
    parser.add_argument("--network", choices=list(PUBLISHED), default="vgg16")
    parser.add_argument("--weight-decay", type=float, default=0.01, help="of both optimizers")
    args = flags.parse(parser, argv)
    args = flags.filled(args, batch_size=128 if args.network == "resnext18" else 256)
    return comparing.main(make_recipe(args), args)


if __name__ == "__main__":
    main()
