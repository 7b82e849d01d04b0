"""A variational model's test NLL against the time that it has trained."""

import time

import keras
import numpy as np

import tfp_bdl as bdl
from examples.recipes import arrays, running

_EXAMPLES, _PASSES, _SCORINGS = 2048, 4, 10


class Curve(keras.callbacks.Callback):
    """Scores the model before training, and after epochs that grow further apart.

    The clock stops for scoring, for backups and for compiling the step, which are the same for
    every start. A resumed run continues the curve from its file.

    Attributes:
        points: Lists of the epoch, the seconds so far and the NLL.
    """

    def __init__(self, run, start_seconds):
        super().__init__()
        args, self._path = run.args, run.args.output / "curve.json"
        batches = min(args.test_batches or _EXAMPLES, -(-_EXAMPLES // args.batch_size))
        self._test = arrays.gather(run.data.test(args.batch_size, batches))
        self._due = set(np.ceil(args.epochs * np.linspace(0, 1, _SCORINGS + 1) ** 2).tolist())
        self._batch_size, done = args.batch_size, run.backup.initial_epoch
        stored = (
            running.read_json(self._path) if done else {"seconds": [start_seconds], "points": []}
        )
        self._seconds = stored["seconds"][: done + 1]
        self.points = [point for point in stored["points"] if point[0] <= done]
        self._has_compiled = False

    def on_epoch_begin(self, epoch, logs=None):
        if not self.points:
            self._record(0)
        self._clock = time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        if not self._has_compiled:
            self._has_compiled, self._clock = True, time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self._seconds.append(self._seconds[-1] + time.perf_counter() - self._clock)
        self._record(epoch + 1)

    def _record(self, epoch):
        if epoch in self._due:
            self.points.append([epoch, self._seconds[-1], self._nll()])
        running.write_json(self._path, {"seconds": self._seconds, "points": self.points})

    def _nll(self):
        """Each pass samples new weights. A `Posterior` would compile again for every scoring."""
        x, y = self._test
        passes = [self.model.predict(x, self._batch_size, verbose=0) for _ in range(_PASSES)]
        return bdl.metrics.nll(bdl.Prediction(np.stack(passes), self.model.loss), y)
