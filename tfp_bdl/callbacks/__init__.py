"""Keras callbacks that collect samples or moments, back a run up, or tend variational layers."""

from tfp_bdl.callbacks._annealing import KLAnnealing
from tfp_bdl.callbacks._backup import BackupAndRestore
from tfp_bdl.callbacks._collector.callback import SampleCollector
from tfp_bdl.callbacks._iblm import IBLM
from tfp_bdl.callbacks._swag.callback import SWAG

__all__ = ["IBLM", "SWAG", "BackupAndRestore", "KLAnnealing", "SampleCollector"]
