"""A mean-field VGG16 on CIFAR-10, started by I-BLM (Rossi, Michiardi & Filippone 2019)."""

import functools
import math
import time

import keras

import tfp_bdl as bdl
from examples.recipes import comparing, curves, flags, networks, running, sources

OURS = "I-BLM"
STARTS = (OURS, "He", "MAP", "LSUV", "orthogonal", "Xavier", "heuristic", "uninformative")
PUBLISHED = {
    OURS: "NLL 0.637, error 16.7% (unconfirmed)",
    "MAP": "NLL 0.750, error 20.1% (unconfirmed)",
}


def kl_weight(step):
    """As in the authors' code: the KL comes in around step 30,000, and stops at a tenth."""
    return 0.1 / (1 + math.exp(-0.00125 * (step - 30_000)))


def start(run, name):
    """Sets the model's first weights, and returns the seconds that this took."""
    model, seed, initializers = run.model, run.args.seed, bdl.initializers
    data, clock = run.one_pass(augments=False), time.perf_counter()
    if name == OURS:
        initializers.iblm(model, data, seed=seed, verbose=int(run.args.verbose == 1))
    elif name == "MAP":  # It gets I-BLM's time, and its compiling is free.
        seconds = seconds_of_iblm(run)
        initializers.map_estimate(model, data, seconds=seconds, seed=seed)
        return seconds
    elif name == "LSUV":
        initializers.lsuv(model, data, seed=seed)
    elif name == "orthogonal":
        initializers.orthogonal(model, seed=seed)
    elif name != "He":  # That is how the layers are built.
        getattr(initializers, name.lower())(model)
    return time.perf_counter() - clock


def seconds_of_iblm(run):
    """From its run with this seed, which a comparison has finished first."""
    output = run.args.output
    finished = running.read_json(output.parents[1] / OURS / output.name / "result.json")
    return finished["curve"][0][1]


def train(run, name):
    args = run.args
    rate = bdl.schedules.Polynomial(args.learning_rate, offset=10_000, power=0.75)
    with run.scope():
        model = networks.mean_field_vgg16(
            run.data.shape, run.data.num_classes, run.size, num_data=run.num_data
        )
        run.compile(model, keras.optimizers.Adam(rate))
    seconds = None if run.backup.initial_epoch else start(run, name)
    callbacks = [bdl.callbacks.KLAnnealing(kl_weight)]
    if args.compare:
        callbacks.append(curve := curves.Curve(run, seconds))
        run.notes["curve"] = curve.points
    run.fit(*callbacks, augments=args.augment)
    return run.save_draws(args.num_draws)


def make_recipe(args):
    published = PUBLISHED if sources.original_of(args.dataset) == "cifar10" else {}
    methods = [
        running.Method(name, functools.partial(train, name=name), 1e-3, published.get(name))
        for name in STARTS
        if name in (OURS, *args.starts)
    ]
    return running.Recipe(methods, epochs=200, least_epochs=4)


def main(argv=None):
    parser = flags.make_parser(__doc__, dataset="cifar10")
    add = parser.add_argument
    add("--num-draws", type=flags.count, help="default: 128, or 8 with --minutes")
    add("--augment", action="store_true")
    add("--starts", nargs="+", choices=STARTS[1:], default=STARTS[1:], help="for --compare")
    args = flags.parse(parser, argv)
    if args.tune:
        parser.error("every start has the same optimizer, so this recipe has no --tune")
    args = flags.filled(args, batch_size=128, num_draws=8 if args.minutes else 128)
    return comparing.main(make_recipe(args), args)


if __name__ == "__main__":
    main()
