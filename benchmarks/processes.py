"""The wall time of one `sample` call on two JAX processes, against that on one process.

Each process is pinned to a core of its own. The time includes compiling, and sending the draws.
Two unconnected processes, with half the chains each, show the best that the machine allows.
It needs Linux and two idle cores.
"""

import argparse
import functools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TARGET, CHAINS, SIZE, FEATURES = 0.6, 4, 1280, 5


def work(address, count, index, epochs, folder):
    import jax
    import keras

    import tfp_bdl as bdl
    from benchmarks.small_networks import network

    if address:
        jax.config.update("jax_cpu_collectives_implementation", None)  # The chains need none.
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, count, index, **options)
    keras.ops.zeros(1)  # The backend starts before the clock does.
    rng = np.random.default_rng(0)
    x = rng.normal(size=(SIZE, FEATURES)).astype("float32")
    y = np.sin(x.sum(axis=1)) + 0.1 * rng.normal(size=SIZE)
    make = functools.partial(network, FEATURES)
    chains = CHAINS if address else CHAINS // count
    options = {"chains": chains, "epochs": epochs, "batch_size": 128, "seed": 0, "verbose": 0}
    began = time.perf_counter()
    posterior = bdl.sample(make, x, y, likelihood=bdl.likelihoods.Normal(), **options)
    seconds = time.perf_counter() - began
    np.savez(folder / f"{index}.npz", seconds=seconds, outputs=posterior.predict_draws(x[:8]))


def run(count, epochs, *, are_connected):
    """The seconds of the slowest process, and each one's outputs for every draw."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}" if are_connected else ""
    settings = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "benchmarks.processes", "--epochs", str(epochs), "--work"]
    with tempfile.TemporaryDirectory() as folder:
        started = [
            subprocess.Popen(
                [*command, address, str(count), str(index), folder],
                env=settings | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"},
                preexec_fn=functools.partial(os.sched_setaffinity, 0, {core}),
            )
            for index, core in enumerate(sorted(os.sched_getaffinity(0))[:count])
        ]
        if any([process.wait() for process in started]):
            sys.exit("A process failed.")
        results = [dict(np.load(Path(folder, f"{index}.npz"))) for index in range(count)]
    return max(float(each["seconds"]) for each in results), [each["outputs"] for each in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=14_000, help="aim at a minute on one process")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        address, count, index, folder = args.work
        work(address, int(count), int(index), args.epochs, Path(folder))
        return
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("This needs two cores.")
    ratios, floors = [], []
    for _ in range(args.rounds):
        one, [expected] = run(1, args.epochs, are_connected=False)
        two, found = run(2, args.epochs, are_connected=True)
        ratios.append(two / one)
        floors.append(run(2, args.epochs, are_connected=False)[0] / one)
        gap = max(np.abs(each - expected).max() for each in found)
        print(f"one process {one:.1f} s, two {two:.1f} s; the draws' outputs differ by {gap:.1g}")
    print(f"two / one: {statistics.median(ratios):.2f} (the target is at most {TARGET})")
    print(f"two unconnected / one: {statistics.median(floors):.2f}")


if __name__ == "__main__":
    main()
