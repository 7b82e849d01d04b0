"""One network, an ensemble and `bdl.sample`: on digits never seen, and across a gap in the data."""

import argparse
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tfp_bdl as bdl

KNOWN_DIGITS = 8
MEMBERS = 5
BATCH_SIZE = 64
GAP = (-0.8, 0.8)
BLUE, ORANGE = "#2a6fbb", "#e8702a"


def digit_network():
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(KNOWN_DIGITS)])


def curve_network():
    hidden = [keras.layers.Dense(32, "tanh") for _ in range(2)]
    last = keras.layers.Dense(1), bdl.layers.LearnedScale()
    return keras.Sequential([keras.Input((1,)), *hidden, *last])


def curve(rng, x):
    return np.sin(2.5 * x) + 0.1 * rng.normal(size=x.shape)


def ensemble(make, x, y, likelihood, steps):
    """Networks trained by AdamW, in one model that is compiled once."""
    model, members = make(), []
    schedule = keras.optimizers.schedules.CosineDecay(0.01, steps)
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.1)
    model.compile(optimizer, likelihood, steps_per_execution=100, jit_compile=True)
    optimizer.build(model.trainable_weights)
    data = bdl.batches(x, y, batch_size=BATCH_SIZE, drop_remainder=True).repeat()
    for _ in range(MEMBERS):
        model.set_weights(make().get_weights())
        optimizer.set_weights([np.zeros(v.shape, v.dtype) for v in optimizer.variables])
        model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)
        members.append(bdl.Posterior.from_model(model, num_draws=1))
    return bdl.Posterior.merge(members)


def three_ways(make, x, y, likelihood, steps, **options):
    networks = ensemble(make, x, y, likelihood, steps)
    posterior = bdl.sample(make, x, y, likelihood=likelihood, temperature=1, **options)
    return {"one network": networks[0], f"{MEMBERS} networks": networks, "bdl.sample": posterior}


def show_digits(row, effort):
    images, labels = load_digits(return_X_y=True)
    images, is_known = images / 16, labels < KNOWN_DIGITS
    x, x_test, y, y_test = train_test_split(images[is_known], labels[is_known], random_state=0)
    options = {"epochs": round(350 * effort), "batch_size": 128}
    likelihood = bdl.likelihoods.Categorical()
    found = three_ways(digit_network, x, y, likelihood, round(800 * effort), **options)
    for axes, (name, posterior) in zip(row, found.items(), strict=True):
        known, unseen = (posterior.predict(each, verbose=0) for each in (x_test, images[~is_known]))
        for label, each, colour in (("digits 0-7", known, BLUE), ("unseen 8, 9", unseen, ORANGE)):
            confidence = 100 * each.mean().max(axis=1)
            shares = np.full(len(confidence), 100 / len(confidence))
            axes.hist(
                confidence, range(10, 101, 10), weights=shares, alpha=0.7, color=colour, label=label
            )
        sure = np.mean(unseen.mean().max(axis=1) > 0.9)
        accuracy, nll = bdl.metrics.accuracy(known, y_test), bdl.metrics.nll(known, y_test)
        price = f"accuracy {accuracy:.1%}, NLL {nll:.3f}"
        print(f"{name:12} {price}, over 90% sure of {sure:.1%} of the unseen digits")
        axes.set(xlabel="confidence, %", ylim=(0, 100))
        axes.set_title(name, fontsize=14, weight="bold")
        axes.text(
            0.04,
            0.88,
            f"sure of {sure:.0%} of unseen digits",
            color=ORANGE,
            weight="bold",
            transform=axes.transAxes,
        )
        axes.text(0.04, 0.77, f"on 0-7: {price}", color=BLUE, transform=axes.transAxes)
    row[0].set_ylabel("% of images")
    row[0].legend(loc="center left", frameon=False)


def show_gap(row, effort, rng):
    x, x_test = rng.choice([-1, 1], (2, 128, 1)) * rng.uniform(GAP[1], 2, (2, 128, 1))
    x_gap, grid = rng.uniform(*GAP, (500, 1)), np.linspace(-3, 3, 150)[:, np.newaxis]
    y, y_test, y_gap = (curve(rng, each) for each in (x, x_test, x_gap))
    likelihood, epochs = bdl.likelihoods.Normal(), round(5000 * effort)
    found = three_ways(curve_network, x, y, likelihood, round(1500 * effort), epochs=epochs)
    for axes, (name, posterior) in zip(row, found.items(), strict=True):
        near, gap = (
            posterior.evaluate(*each, verbose=0) for each in ((x_test, y_test), (x_gap, y_gap))
        )
        price = f"NLL {near['nll']:.2f} near the data, {gap['nll']:.2f} in the gap"
        print(f"{name:12} {price}, where 90% intervals cover {gap['coverage_90']:.0%}")
        prediction = posterior.predict(grid, verbose=0)
        low, high = prediction.interval(0.9)
        axes.fill_between(
            grid[:, 0], low[:, 0], high[:, 0], color=BLUE, alpha=0.3, lw=0, label="90% interval"
        )
        axes.plot(grid, prediction.mean(), color=BLUE)
        axes.plot(grid, np.sin(2.5 * grid), "--", color=ORANGE, label="truth")
        axes.plot(x, y, ".", color="black", markersize=3)
        axes.set(ylim=(-3, 3.5), xlabel="x")
        axes.text(0.04, 0.9, price, color=BLUE, transform=axes.transAxes)
    row[0].legend(loc="lower left", frameon=False, ncols=2)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies every run's length")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, default=Path("figures/demo.png"))
    args = parser.parse_args(arguments)
    keras.utils.set_random_seed(args.seed)
    figure = Figure(figsize=(11, 6), layout="constrained")
    digits, gap = figure.subplots(2, 3, sharey="row")
    show_digits(digits, args.effort)
    show_gap(gap, args.effort, np.random.default_rng(args.seed))
    args.figure.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.figure, dpi=100)
    print(f"Saved {args.figure}")


if __name__ == "__main__":
    main()
