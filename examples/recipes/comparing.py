"""Runs a recipe: its own method alone, or beside its baselines with tuned rates and many seeds."""

import math
import sys

import tfp_bdl as bdl
from examples.recipes import flags, reporting, running, scaling, sources

_STRIDE = 2.5
# A finished run is used again if all its other flags are the same.
_WITHOUT_EFFECT = {"output", "verbose", "minutes", "seeds", "tune", "starts"}


def main(recipe, args):
    """Returns the scores of the paper's method, by test set, or all the results of a comparison."""
    try:
        experiment = running.Experiment(recipe, args)
        if args.minutes:
            args = scaling.scaled(experiment, args)
        return _compare(experiment, args) if args.compare else _run_alone(experiment, args)
    except sources.DatasetError as error:
        sys.exit(str(error))


def search(score, start, trials):
    """`{rate: score}`: strides on while the best rate is at an end, and else looks closer to it."""
    scores = {rate: score(rate) for rate in (_rounded(start / _STRIDE), start)}
    for _ in range(trials - 2):
        rates, best = sorted(scores), max(scores, key=scores.get)
        if best == rates[0]:
            rate = best / _STRIDE
        elif best == rates[-1]:
            rate = best * _STRIDE
        else:
            place = rates.index(best)
            neighbours = rates[place - 1], rates[place + 1]
            widest = max(neighbours, key=lambda r: (round(abs(math.log(r / best)), 2), scores[r]))
            rate = math.sqrt(best * widest)
        scores[_rounded(rate)] = score(_rounded(rate))
    return dict(sorted(scores.items()))


def _run_alone(experiment, args):
    method, run = experiment.recipe.methods[0], running.Run(experiment, args)
    result = run.train_and_score(method)
    if bdl.distribute.is_chief(run.model):
        rows = {method.name: _row(method, run.args.learning_rate, [result])}
        print(reporting.report({"size": _size(run), "methods": rows}))
    return result["scores"]


def _compare(experiment, args):
    methods, size = experiment.recipe.methods, _size(running.Run(experiment, args))
    tuned = [method for method in methods if args.tune and not method.tuned_as]
    trials = {method.name: _tune(experiment, args, method) for method in tuned}
    rows = {}
    for method in methods:
        tried = trials.get(method.tuned_as or method.name)
        rate = max(tried, key=tried.get) if tried else args.learning_rate or method.learning_rate
        rows[method.name] = _row(method, rate, []) | {"tried": trials.get(method.name)}
    for seed in range(args.seed, args.seed + args.seeds):
        for method in methods:
            row = rows[method.name]
            own = flags.replaced(args, seed=seed, learning_rate=row["rate"])
            row["runs"].append(_result(experiment, own, method, f"seed-{seed}"))
    results = {"size": size, "methods": rows}
    running.write_json(args.output / "results.json", results)
    print(reporting.report(results))
    return results


def _tune(experiment, args, method):
    def accuracy(rate):
        # A seed that no scored run has, so that its luck is not chosen along with the rate.
        own = flags.replaced(args, learning_rate=rate, seed=args.seed + 1000)
        result = _result(experiment, own, method, f"rate-{rate:g}", validates=True)
        return result["scores"][args.dataset]["accuracy"] if result["scores"] else 0.0

    return search(accuracy, args.learning_rate or method.learning_rate, args.tune)


def _result(experiment, args, method, name, *, validates=False):
    args = flags.replaced(args, output=args.output / method.name / name)
    path = args.output / "result.json"
    settings = {k: str(v) for k, v in vars(args).items() if k not in _WITHOUT_EFFECT}
    if (result := running.read_json(path)) and result.pop("settings") == settings:
        return result
    print(f"Running {method.name}, {name}", flush=True)
    run = running.Run(experiment, args, validates=validates)
    try:
        result = run.train_and_score(method)
    except FloatingPointError as error:  # The other runs' results still count.
        print(error)
        result = {"scores": None, **run.notes}
    running.write_json(path, result | {"settings": settings})
    return result


def _row(method, rate, runs):
    return {"rate": rate, "published": method.published, "runs": runs}


def _size(run):
    return {
        "dataset": run.args.dataset,
        "examples": run.num_data,
        "side": run.data.shape[0],
        "width": run.size.width,
        "epochs": run.args.epochs,
        "steps": run.steps,
    }


def _rounded(rate):
    return float(f"{rate:.3g}")
