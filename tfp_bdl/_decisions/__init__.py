"""Decisions whose guarantees come from held-out data: intervals, sets, and when to abstain."""

from tfp_bdl._decisions.abstention import Abstention, calibrate_abstention
from tfp_bdl._decisions.classes import scores_of_labels
from tfp_bdl._decisions.conformal import Conformal, conformalize
from tfp_bdl._decisions.predictor import Head, Predictor
