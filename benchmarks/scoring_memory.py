"""Peak memory of scoring a segmentation model, above what the process held before. Linux only."""

import multiprocessing
from pathlib import Path

# The images' side, the classes and the draws: a small case, and then ten times each size.
CASES = [(128, 4, 2), (405, 4, 2), (128, 40, 2), (128, 4, 20)]


def peak_megabytes(action):
    def read(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


def measure(method, side, classes, draws):
    import keras
    import numpy as np

    import tfp_bdl as bdl

    layers = [keras.layers.Dense(classes), keras.layers.SpatialDropout2D(0.2)]
    model = keras.Sequential([keras.Input((side, side, 1)), *layers])
    likelihood = bdl.likelihoods.Categorical()
    posterior = bdl.Posterior.from_model(model, num_draws=draws, likelihood=likelihood)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((64, side, side, 1), np.float32)
    y = rng.integers(classes, size=x.shape[:-1], dtype=np.uint8)
    posterior.evaluate(x[:1], y[:1], verbose=0)  # Tracing takes memory of its own.
    if method == "evaluate":
        return f"{peak_megabytes(lambda: posterior.evaluate(x, y, verbose=0)):.0f} MB"
    peak = peak_megabytes(lambda: posterior.predict(x, verbose=0).epistemic())
    return f"{peak / (draws * classes * x.nbytes / 2**20):.2f} times the outputs"


if __name__ == "__main__":
    jobs = [*(("evaluate", *case) for case in CASES), ("epistemic", 128, 10, 20)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for job in jobs:
            title = "{}, side {}, {} classes, {} draws:".format(*job)
            print(title, pool.apply(measure, job), flush=True)
