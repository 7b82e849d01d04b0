"""Models of a raw table: the default network, and the wrapper of a user's own."""

from tfp_bdl._tables.model import OneHotModel, schema_of
from tfp_bdl._tables.network import TableNetwork
