"""Keras callbacks that collect samples or moments, back a run up, or manage variational layers."""

from tfp_bdl.callbacks._backup import BackupAndRestore
from tfp_bdl.callbacks._collector import SampleCollector
from tfp_bdl.callbacks._swag import SWAG
from tfp_bdl.callbacks._variational import IBLM, KLAnnealing

__all__ = ["IBLM", "SWAG", "BackupAndRestore", "KLAnnealing", "SampleCollector"]
