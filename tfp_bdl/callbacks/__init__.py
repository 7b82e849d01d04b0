"""Keras callbacks that collect samples or moments, back a run up, or tend variational layers."""

from tfp_bdl.callbacks._backup import BackupAndRestore
from tfp_bdl.callbacks._collector import SampleCollector
from tfp_bdl.callbacks._sinks import priors_of as priors_of
from tfp_bdl.callbacks._swag import SWAG
from tfp_bdl.callbacks._variational import IBLM, KLAnnealing

__all__ = ["IBLM", "SWAG", "BackupAndRestore", "KLAnnealing", "SampleCollector"]
