"""Draws in memory and on disk, and the file format of a store."""

from tfp_bdl._store.chain_folder import ChainFolder, header_for, serialize_for_store
from tfp_bdl._store.directory import Store, open_store, write_store
from tfp_bdl._store.draws import (
    NEW_SEEDS,
    SHARED_SEED,
    Chain,
    Draw,
    Record,
    Source,
    Values,
    chains_sharing_a_seed,
    check_same_columns,
    columns_of_draws,
    in_memory,
)
from tfp_bdl._store.files import (
    DamagedFileError,
    Lock,
    local_path,
    read_arrays,
    read_header,
    write_arrays,
)

__all__ = [
    "NEW_SEEDS",
    "SHARED_SEED",
    "Chain",
    "ChainFolder",
    "DamagedFileError",
    "Draw",
    "Lock",
    "Record",
    "Source",
    "Store",
    "Values",
    "chains_sharing_a_seed",
    "check_same_columns",
    "columns_of_draws",
    "header_for",
    "in_memory",
    "local_path",
    "open_store",
    "read_arrays",
    "read_header",
    "serialize_for_store",
    "write_arrays",
    "write_store",
]
