"""Batches of small graphs that are joined into one, and a network that pools each graph."""

import keras
import numpy as np
from keras import layers, ops


@keras.saving.register_keras_serializable("tests")
class Pooling(keras.Model):
    def __init__(self, outputs=1, **options):
        super().__init__(**options)
        self.message, self.last = layers.Dense(3, "tanh"), layers.Dense(outputs)

    def build(self, shapes):
        self.message.build((None, 2))
        self.last.build((None, 3))

    def pooled(self, graphs):
        count = ops.shape(graphs["nodes"])[0]
        sent = ops.take(graphs["nodes"], graphs["edges"][0], axis=0)
        nodes = self.message(graphs["nodes"] + ops.segment_sum(sent, graphs["edges"][1], count))
        return ops.segment_sum(nodes, graphs["owner"], ops.shape(graphs["size"])[0])

    def call(self, graphs):
        return self.last(self.pooled(graphs))


def joined(sizes, rng):
    """In each graph, the first node sends to the others."""
    owner, firsts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
    receivers = np.setdiff1d(np.arange(len(owner)), firsts)
    graphs = {
        "nodes": rng.normal(size=(len(owner), 2)).astype("float32"),
        "edges": np.int32([firsts[owner[receivers]], receivers]),
        "owner": np.int32(owner),
        "size": np.int32(sizes),
    }
    return graphs, np.float32(sizes)[:, None] % 2


BATCHES = [joined(sizes, np.random.default_rng(0)) for sizes in ([2, 3, 4], [5, 2, 3, 2], [3] * 3)]
Y = np.concatenate([y for _, y in BATCHES])


class Dataset(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]


def network():
    (model := Pooling())(BATCHES[0][0])
    return model
