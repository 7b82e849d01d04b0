"""Users' data: arrays and frames, passes over it in batches, its size and its fingerprint."""

from tfp_bdl._data import arrays, streams
from tfp_bdl._data.arrays import Columns, as_batch, as_tensors, check_column_order, keeps_float64
from tfp_bdl._data.batching import batched, batches
from tfp_bdl._data.counting import (
    batches_in_one_pass,
    check_num_data_after_pass,
    check_num_data_before_fit,
    count_fit_examples,
    fit_batch_size,
    fit_columns,
    fits_on_arrays,
)
from tfp_bdl._data.fingerprint import (
    Fingerprint,
    are_comparable,
    fingerprint_arrays,
    fingerprint_dataset,
    fingerprint_differences,
    fingerprint_without_inputs,
)
from tfp_bdl._data.groups import Groups
from tfp_bdl._data.holding import Held, hold
from tfp_bdl._data.labels import labels_of
from tfp_bdl._data.misreadings import check_column
from tfp_bdl._data.scaling import Scaling, centre_and_spread, column_scaling, wild_values
from tfp_bdl._data.schema import ENCODED, Column, Schema
from tfp_bdl._data.streams import Rows
from tfp_bdl._data.table_targets import real_targets, require_known
from tfp_bdl._data.tables import Values, has_names, read_table
