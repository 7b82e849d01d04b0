"""`sample` on each kind of dataset, against the same run on arrays: wall time for the whole call.

It uses the small regression network, whose cheap steps make reading weigh the most. It also times
reading as many batches with no training, which is the least that a streamed dataset can take.
"""

import argparse
import collections
import itertools
import time

import keras
import numpy as np

import tfp_bdl as bdl
from benchmarks.small_networks import network

SIZE, FEATURES, BATCH_SIZE = 1200, 5, 128  # The last batch of an epoch is short.
PER_EPOCH = -(-SIZE // BATCH_SIZE)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(SIZE, FEATURES)).astype("float32")
Y = (np.sin(X.sum(axis=1)) + 0.1 * RNG.normal(size=SIZE)).astype("float32")


class Indexed(keras.utils.PyDataset):
    def __init__(self, *, shuffles, noise=0.0):
        super().__init__()
        self.order, self.shuffles, self.noise = RNG.permutation(SIZE), shuffles, noise

    def __len__(self):
        return PER_EPOCH

    def __getitem__(self, index):
        rows = self.order[index * BATCH_SIZE : (index + 1) * BATCH_SIZE]
        noise = self.noise and self.noise * RNG.standard_normal((len(rows), FEATURES), "float32")
        return X[rows] + noise, Y[rows]

    def on_epoch_end(self):
        if self.shuffles:
            self.order = RNG.permutation(SIZE)


def sources():
    found = {
        "bdl.batches": bdl.batches(X, Y, batch_size=BATCH_SIZE),
        "PyDataset, shuffled": Indexed(shuffles=True),
        "PyDataset, fixed": Indexed(shuffles=False),
        "PyDataset, augmented": Indexed(shuffles=True, noise=0.01),
    }
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        shuffled = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(SIZE).batch(BATCH_SIZE)
        noisy = shuffled.map(lambda x, y: (x + tf.random.normal(tf.shape(x), 0, 0.01), y))
        found |= {"tf.data, shuffled": shuffled, "tf.data, augmented": noisy.prefetch(8)}
    return found


def seconds(*data, **options):
    began, likelihood = time.perf_counter(), bdl.likelihoods.Normal()
    bdl.sample(lambda: network(FEATURES), *data, likelihood=likelihood, verbose=0, **options)
    return time.perf_counter() - began


def seconds_to_read(source, epochs):
    """It is estimated from a twentieth of the epochs."""
    count, began = epochs * PER_EPOCH // 20, time.perf_counter()
    if isinstance(source, Indexed):
        elements = (source[step % PER_EPOCH] for step in range(count))
    else:
        elements = itertools.islice(source.repeat(), count)
    collections.deque(elements, 0)
    return 20 * (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4000)
    parser.add_argument("--chains", type=int, nargs="+", default=[4, 1])
    arguments = parser.parse_args()
    seconds(X, Y, chains=1, epochs=2000)  # It pays for starting the backend.
    for chains in arguments.chains:
        options = {"chains": chains, "epochs": arguments.epochs, "seed": 0}
        # As many steps in an epoch as the datasets have.
        on_arrays = seconds(X, Y, batch_size=SIZE // PER_EPOCH, **options)
        print(f"{chains} chains on arrays: {on_arrays:.1f} s", flush=True)
        for name, source in sources().items():
            taken = seconds(source, **options)
            text = f"  {name:20} {taken:5.1f} s, {taken / on_arrays:.2f} x arrays"
            if "augmented" in name:
                text += f"; only reading {seconds_to_read(source, chains * arguments.epochs):.1f} s"
            print(text, flush=True)


if __name__ == "__main__":
    main()
