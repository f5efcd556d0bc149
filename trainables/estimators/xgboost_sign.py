"""Boosted trees on the signs of the inputs."""

from trainables.estimators.xgboost import XGBoost


class XGBoostSign(XGBoost):
    uses_input_signs = True
