"""The training inputs on which a callback measures BatchNorm's statistics for its draws."""

from tfp_bdl._base.types import Inputs
from tfp_bdl._data import arrays, excerpts, streams
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import batch_norm
from tfp_bdl.callbacks._run import Run

NEEDS_INPUTS = (
    "some training inputs, on which to measure BatchNorm's statistics for each draw, since those "
    "of a generator or a hand-written loop cannot be read"
)
_BATCH_SIZE = 128


def normalization_inputs(run: Run, given: Inputs = None) -> list[Rows]:
    """No batches if the model needs none. One that is not built may yet make a BatchNorm."""
    if run.model.built and not batch_norm.normalizations(run.model):
        return []
    if given is None:
        return run.excerpt()
    if arrays.is_stream(given):
        return excerpts.of_dataset(given)
    rows = streams.as_rows(given, None, None, run.describe().get("columns"))
    return excerpts.of_arrays(rows, _BATCH_SIZE)
