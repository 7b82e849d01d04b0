"""`sample` and `laplace` against a carefully trained rival, on fourteen ordinary networks.

Every result is kept in the output folder and is not repeated. With --validation the scores are on
the validation rows, for choosing defaults. `sample` never sees those rows, unlike the rival.
The rival, whose search takes minutes, and `laplace` around its network run for the seed 0 alone.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np

import tfp_bdl as bdl
from benchmarks import common
from benchmarks.zoo import problems, report
from benchmarks.zoo.rival import Rival


def scores(posterior, problem, part):
    """The NLL is that of one target, such as a pixel."""
    x, y = getattr(problem, part)
    found = posterior.evaluate(x, y, batch_size=1000, verbose=0)
    return found | {"nll": found["nll"] / math.prod(y.shape[1:])}


def likelihood_for(problem):
    return bdl.likelihoods.Categorical() if problem.classifies else bdl.likelihoods.Normal()


def run_sample(problem, rival, seed, args):
    options = {"chains": args.chains, "epochs": args.epochs, "seed": seed, "verbose": 0}
    began, clock = time.monotonic(), time.process_time()
    posterior = bdl.sample(
        problem.make, *problem.train, likelihood=likelihood_for(problem), **options
    )
    found = {"seconds": time.monotonic() - began, "cpu_seconds": time.process_time() - clock}
    found |= {name: posterior.settings[name] for name in ("epochs", "batch_size", "temperature")}
    found["chains"] = len(set(posterior.chains))
    found["epochs_in_all"] = found["chains"] * found["epochs"]
    found["epochs_in_all"] += posterior.settings.get("pilot_epochs", 0)
    return found | scores(posterior, problem, args.part)


def run_rival(problem, rival, seed, args):
    """It may spend as much as the costliest of our runs."""
    paths = [path_of(args, "sample", each) for each in args.seeds]
    epochs = max(json.loads(path.read_text())["epochs_in_all"] for path in paths)
    return rival.scores(epochs, seed, args.part)


def run_laplace(problem, rival, seed, args):
    """Around the rival's best network. The plain Gaussian has the same prior, and no narrowing."""
    model, options = rival.best_model(), {"likelihood": likelihood_for(problem)}
    fit = bdl.laplace(model, *problem.train, seed=seed, verbose=0, **options)
    prior = bdl.priors.Normal(fit.settings["prior_scale"])
    plain = bdl.laplace(model, *problem.train, prior=prior, seed=seed, verbose=0, **options)
    network = bdl.Posterior.from_model(model, num_draws=1, dropout=False, **options)
    found = {"network": {"nll": scores(network, problem, args.part)["nll"]}}
    inputs = getattr(problem, args.part)[0][: len(problem.unfamiliar)], problem.unfamiliar
    for name, posterior in ("laplace", fit), ("plain", plain):
        predictions = [posterior.predict(x, verbose=0) for x in inputs]
        auroc = bdl.metrics.ood_auroc(*predictions, "epistemic")
        found[name] = {"nll": scores(posterior, problem, args.part)["nll"], "auroc": auroc}
    return found


METHODS = {"sample": run_sample, "rival": run_rival, "laplace": run_laplace}


def path_of(args, method, seed):
    budget = f"{args.chains}x{args.epochs}" if args.epochs or args.chains else "default"
    return args.output / "results" / args.part / f"{args.row}-{budget}-{method}-{seed}.json"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("--rows", nargs="*", choices=problems.ROWS, default=list(problems.ROWS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--chains", type=int)
    parser.add_argument("--epochs", type=int, help="of each chain")
    parser.add_argument("--validation", dest="part", action="store_const", const="validation")
    parser.add_argument("--output", type=Path, default=Path("build/zoo"))
    parser.add_argument("--figure", type=Path, help="where to draw the results")
    common.add_fashion_mnist_argument(parser)
    args = parser.parse_args(namespace=argparse.Namespace(part="test"))
    results = args.output / "results" / args.part
    results.mkdir(parents=True, exist_ok=True)
    folders = problems.Folders(args.data, args.fashion_mnist, args.output)
    for args.row in args.rows:  # noqa: B020
        problem = problems.ROWS[args.row](folders)
        rival = Rival(problem, args.output / args.row)
        for method in args.methods:
            for seed in args.seeds:
                path = path_of(args, method, seed)
                is_due = method == "sample" or (
                    not seed and (method == "rival" or problem.classifies)
                )
                if is_due and not path.exists():
                    found = METHODS[method](problem, rival, seed, args)
                    path.write_text(json.dumps(found, default=np.generic.item))
                    print(path.stem, path.read_text(), flush=True)
    report.print_tables(results)
    if args.figure:
        report.draw(results, args.figure)


if __name__ == "__main__":
    main()
