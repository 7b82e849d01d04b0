"""cSGLD and cSGHMC (Zhang et al. 2020): ResNet-18 on CIFAR, and ResNet-50 on ImageNet."""

import functools

import tfp_bdl as bdl
from examples.recipes import comparing, flags, networks, running, sources

# From the authors' code. The temperature is theirs too: far colder than the Bayesian posterior's.
CIFAR = {"batch_size": 64, "cycles": 4, "momentum": 0.1}
# The usual settings for ResNet-50, cut into cycles; they are not the paper's.
IMAGENET = {"batch_size": 256, "cycles": 3, "momentum": 0.9}
# For the cyclical sampler, the plain sampler, snapshots and SGD.
PUBLISHED = {
    ("cifar10", "sgld"): ("error {}%", ("4.29", "5.20", "4.46", "5.29")),
    ("cifar10", "sghmc"): ("error {}%", ("4.27", "4.93", "4.39", "5.17")),
    ("cifar100", "sgld"): ("error {}%", ("20.55", "23.23", "20.83", "23.61")),
    ("cifar100", "sghmc"): ("error {}%", ("20.50", "22.60", "20.81", "22.98")),
    ("imagenet2012", "sghmc"): ("NLL {}", ("0.8882", "0.9308", "0.8941", "0.9595")),
}


def parse(argv):
    parser = flags.make_parser(__doc__, dataset="cifar10")
    add = parser.add_argument
    add("--sampler", choices=("sgld", "sghmc"), default="sghmc")
    add("--cycles", type=flags.count)
    add("--samples-per-cycle", type=flags.count, default=3, help="from its last epochs")
    add("--momentum", type=float)
    add("--weight-decay", type=flags.positive, help="sets the prior's scale")
    add("--temperature", type=float, help="default: 1 / the number of examples")
    args = flags.parse(parser, argv)
    args = flags.filled(args, **(IMAGENET if is_imagenet(args) else CIFAR))
    if (args.epochs or 0) % args.cycles:
        parser.error(f"--epochs must be a multiple of --cycles, {args.cycles}")
    return flags.filled(args, weight_decay=1e-4 if is_imagenet(args) else 5e-4)


def is_imagenet(args):
    return args.dataset == "imagenet2012"


def make_sampler(run, schedule, *, has_noise):
    """Without noise it is SGD, on the same loss."""
    args = run.args
    temperature = 1 / run.num_data if args.temperature is None else args.temperature
    options = {
        "num_data": run.num_data,
        "prior": bdl.priors.Normal((args.weight_decay * run.num_data) ** -0.5),
        "temperature": temperature if has_noise else 0.0,
    }
    if args.sampler == "sgld":
        return bdl.optimizers.SGLD(schedule, **options)
    return bdl.optimizers.SGHMC(schedule, momentum=args.momentum, **options)


def train(run, *, has_cycles, has_noise):
    args = run.args
    epochs = args.epochs // args.cycles if has_cycles else args.epochs
    samples, epochs_between = args.samples_per_cycle if has_noise else 1, 1
    if has_noise and not has_cycles:  # As many samples in all, from about the last quarter.
        samples *= args.cycles
        epochs_between = max(1, round(epochs / 4 / samples))
    schedule = bdl.schedules.Cyclical(
        args.learning_rate,
        steps_per_cycle=epochs * run.steps_per_epoch,
        exploration=max(0, 1 - samples * epochs_between / epochs),
    )
    network = networks.resnet50 if is_imagenet(args) else networks.resnet18
    with run.scope():
        model = network(run.data.shape, run.data.num_classes, run.size)
        run.compile(model, make_sampler(run, schedule, has_noise=has_noise))
    collector = bdl.callbacks.SampleCollector(
        every=epochs_between * run.steps_per_epoch,
        directory=args.output / "samples",
        x=run.one_pass(),
    )
    run.fit(collector)
    return collector.posterior


def make_recipe(args):
    form, figures = PUBLISHED.get((sources.original_of(args.dataset), args.sampler), ("", [""] * 4))
    rate, sampler = 0.1 if is_imagenet(args) else 0.5, args.sampler.upper()
    # The samplers take the rates that are best without noise, which can only favour the baselines.
    variants = (
        (f"c{sampler}", True, True, "snapshots"),
        (sampler, False, True, "SGD"),
        ("snapshots", True, False, None),
        ("SGD", False, False, None),
    )
    methods = [
        running.Method(
            name,
            functools.partial(train, has_cycles=has_cycles, has_noise=has_noise),
            rate,
            form.format(figure),
            tuned_as,
        )
        for (name, has_cycles, has_noise, tuned_as), figure in zip(variants, figures, strict=True)
    ]
    epochs = 150 if is_imagenet(args) else 200
    epochs = max(1, epochs // args.cycles) * args.cycles
    return running.Recipe(
        methods, epochs, least_epochs=10 * args.cycles, epoch_multiple=args.cycles
    )


def main(argv=None):
    args = parse(argv)
    return comparing.main(make_recipe(args), args)


if __name__ == "__main__":
    main()
