"""The flags that all recipes share. Those that are left out take the recipe's settings."""

import argparse
import math
from pathlib import Path


def make_parser(description, *, dataset):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="for this run alone; run again to resume")
    add("--dataset", default=dataset, help="a prepared set's name, or the path of an .npz file")
    add("--data-dir", help="where the set was prepared (default: TFDS's own)")
    add("--strategy", choices=("one", "mirrored", "multi_worker", "tpu"), default="one")
    add("--tpu", default="local", help="on TensorFlow, the TPU's name (default: this VM's own)")
    add("--precision", choices=("float32", "mixed_bfloat16"), help="default: bfloat16 on a TPU")
    add("--epochs", type=count)
    add("--batch-size", type=count, help="over all replicas")
    add("--learning-rate", type=positive, help="of every method")
    add("--steps-per-execution", type=count, default=1, help="a TPU wants dozens")
    add("--seed", type=int, default=0, help="give independent chains different ones")
    add("--verbose", type=int, choices=(0, 1, 2), default=2)
    add = parser.add_argument_group("comparing with the baselines").add_argument
    add("--minutes", type=positive, help="implies --compare, and shrinks it to about this time")
    add("--compare", action="store_true", help="also run the baselines")
    add("--seeds", type=count, default=1, help="how many runs of each method")
    add("--tune", type=count, metavar="TRIALS", help="rates to try, on held-out training images")
    add = parser.add_argument_group("shrinking the run by hand").add_argument
    add("--train-examples", type=count, help="trains on only so many")
    add("--steps-per-epoch", type=count)
    add("--test-batches", type=count)
    add("--image-size", type=count)
    add("--width", type=positive, help="multiplies the network's filters")
    add("--max-blocks", type=count, help="builds only the network's first blocks")
    return parser


def parse(parser, argv):
    args = parser.parse_args(argv)
    args.compare = args.compare or args.minutes is not None
    if not args.compare and (args.tune or args.seeds > 1):
        parser.error("--seeds and --tune need --compare or --minutes")
    if args.compare and args.strategy == "multi_worker":
        parser.error("--compare and --minutes run on one host, so not with multi_worker")
    if args.tune == 1:
        parser.error("--tune needs at least 2 trials")
    if args.dataset.startswith("cifar10_corrupted"):
        parser.error("cifar10_corrupted has only test images")
    return args


def replaced(args, **changes):
    return argparse.Namespace(**vars(args) | changes)


def filled(args, **settings):
    """A copy in which `settings` stand for the flags that were left out."""
    return replaced(args, **{k: v for k, v in settings.items() if getattr(args, k, None) is None})


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be positive, not {text}")
    return int(text)


def positive(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be positive, not {text}")
    return float(text)
