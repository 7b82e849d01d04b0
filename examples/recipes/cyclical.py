"""cSGLD and cSGHMC (Zhang et al. 2020): ResNet-18 on CIFAR, and ResNet-50 on ImageNet."""

import tfp_bdl as bdl
from examples.recipes import networks, running

# From the authors' code. The temperature is theirs too: far colder than the Bayesian posterior's.
CIFAR = {
    "epochs": 200,
    "batch_size": 64,
    "learning_rate": 0.5,
    "cycles": 4,
    "momentum": 0.1,
    "weight_decay": 5e-4,
}
# The usual settings for ResNet-50, cut into cycles; they are not the paper's.
IMAGENET = {
    "epochs": 150,
    "batch_size": 256,
    "learning_rate": 0.1,
    "cycles": 3,
    "momentum": 0.9,
    "weight_decay": 1e-4,
}
PUBLISHED = {
    ("cifar10", "sgld"): "error 4.29%",
    ("cifar10", "sghmc"): "error 4.27%",
    ("cifar100", "sgld"): "error 20.55%",
    ("cifar100", "sghmc"): "error 20.50%",
    ("imagenet2012", "sghmc"): "nll 0.8882",
}


def parse(argv):
    parser = running.make_parser(__doc__, dataset="cifar10")
    parser.add_argument("--sampler", choices=("sgld", "sghmc"), default="sghmc")
    parser.add_argument("--cycles", type=int)
    parser.add_argument("--samples-per-cycle", type=int, default=3, help="from its last epochs")
    parser.add_argument("--momentum", type=float)
    parser.add_argument("--weight-decay", type=float, help="sets the prior's scale")
    parser.add_argument("--temperature", type=float, help="default: 1 / the number of examples")
    return parser.parse_args(argv)


def make_sampler(run):
    args = run.args
    if args.cycles < 1 or args.epochs % args.cycles:
        raise SystemExit(f"--epochs must be a multiple of --cycles, {args.cycles}.")
    epochs = args.epochs // args.cycles
    schedule = bdl.schedules.Cyclical(
        args.learning_rate,
        steps_per_cycle=epochs * run.steps_per_epoch,
        exploration=max(0, 1 - args.samples_per_cycle / epochs),
    )
    options = {
        "num_data": run.num_data,
        "prior": bdl.priors.Normal((args.weight_decay * run.num_data) ** -0.5),
        "temperature": 1 / run.num_data if args.temperature is None else args.temperature,
    }
    if args.sampler == "sgld":
        return bdl.optimizers.SGLD(schedule, **options)
    return bdl.optimizers.SGHMC(schedule, momentum=args.momentum, **options)


def main(argv=None):
    args = parse(argv)
    is_imagenet = args.dataset == "imagenet2012"
    run = running.Run(args, **(IMAGENET if is_imagenet else CIFAR))
    network = networks.resnet50 if is_imagenet else networks.resnet18
    with run.strategy.scope():
        run.compile(network(run.data.shape, run.data.num_classes, run.size), make_sampler(run))
    # BatchNorm's statistics are measured on the same images, wherever the run has resumed.
    first_epoch = run.batches().take(run.steps_per_epoch)
    collector = bdl.callbacks.SampleCollector(
        every=run.steps_per_epoch, directory=args.output / "samples", x=first_epoch
    )
    run.fit(collector)
    return run.report(collector.posterior, PUBLISHED.get((args.dataset, args.sampler)))


if __name__ == "__main__":
    main()
