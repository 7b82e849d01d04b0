"""Draws in memory and on disk, and the file format of a store."""

from tfp_bdl._store import migrations
from tfp_bdl._store.chain_folder import CHECKPOINT, ChainFolder
from tfp_bdl._store.directory import Calibration, Store, open_store, write_store
from tfp_bdl._store.draws import (
    Chain,
    Draw,
    DrawGroup,
    Draws,
    Record,
    Stack,
    Values,
    serialize_for_store,
)
from tfp_bdl._store.files import (
    DamagedFileError,
    Lock,
    local_path,
    read_arrays,
    read_header,
    write_arrays,
)
from tfp_bdl._store.places import Place, place_of
