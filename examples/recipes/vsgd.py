"""VSGD (Chen et al. 2024) on CIFAR-100: 30,000 steps, the rate halved after each third."""

import keras

import tfp_bdl as bdl
from examples.recipes import networks, running

STEPS = 30_000
PUBLISHED = {"vgg16": "70.1%", "convmixer": "69.8%", "resnext18": "71.4%"}


def main(argv=None):
    parser = running.make_parser(__doc__, dataset="cifar100")
    parser.add_argument("--network", choices=list(PUBLISHED), default="vgg16")
    parser.add_argument("--weight-decay", type=float, default=0.01)
    args = parser.parse_args(argv)
    run = running.Run(
        args, batch_size=128 if args.network == "resnext18" else 256, learning_rate=0.01
    )
    args.epochs = args.epochs or round(STEPS / run.steps_per_epoch)
    third = -(-args.epochs * run.steps_per_epoch // 3)
    rate = keras.optimizers.schedules.ExponentialDecay(args.learning_rate, third, 0.5, True)
    with run.strategy.scope():
        model = getattr(networks, args.network)(run.data.shape, run.data.num_classes, run.size)
        as_published = {"max_variance_ratio": None, "weight_decay": args.weight_decay}
        run.compile(model, bdl.optimizers.VSGD(rate, **as_published))
    run.fit()
    published = args.dataset == "cifar100" and f"accuracy {PUBLISHED[args.network]}"
    return run.report(run.save_draws(1), published)


if __name__ == "__main__":
    main()
