"""The columns of the tables that `analyze` derives from the others."""

import pyarrow as pa

from orchestrator.store.columns import FLOAT, INT, SETTING_TYPES, TEXT

TRANSITIONS = pa.schema(
    {
        "curve_id": TEXT,
        **SETTING_TYPES,
        "config": TEXT,
        "axis": TEXT,
        "method": TEXT,
        "primary": pa.bool_(),
        "distribution": TEXT,
        "n_examples": INT,
        "between": TEXT,
        "point": FLOAT,
        "low": FLOAT,
        "high": FLOAT,
        "seeds": INT,
        "status": TEXT,
        "left_out": INT,
        "note": TEXT,
        "width": FLOAT,
        "crossings": pa.list_(FLOAT),
        "lengths": pa.list_(INT),
        "failed_seeds": INT,
    }
)
CROSSINGS = pa.schema(
    {
        "curve_id": TEXT,
        "method": TEXT,
        "seed": INT,
        "point": FLOAT,
        "low": FLOAT,
        "high": FLOAT,
        "status": TEXT,
        **dict.fromkeys(("pool_seed", "init_seed", "data_seed"), INT),
    }
)
_DISTANCE_RESULT = {
    **SETTING_TYPES,
    **dict.fromkeys(("config", "distribution", "estimator"), TEXT),
    **dict.fromkeys(("point", "low", "high"), FLOAT),
    "seeds": INT,
    "status": TEXT,
    "note": TEXT,
}
NEAREST_STEPS = pa.schema({"curve_id": TEXT, **_DISTANCE_RESULT})
BATCH_CROSSINGS = pa.schema({"first": INT, "second": INT, **_DISTANCE_RESULT})

_CELL = {"cell_id": TEXT, **SETTING_TYPES, "seed": INT, "config": TEXT, "distribution": TEXT}
MIXTURES = pa.schema({**_CELL, "estimator": TEXT, "weight": FLOAT, "explained": FLOAT})
REGIMES = pa.schema(
    {
        **_CELL,
        "between": TEXT,
        "w": FLOAT,
        "w_error": FLOAT,
        "residual": FLOAT,
        "nearest": TEXT,
        "nearest_distance": FLOAT,
        "regime": TEXT,
    }
)
SCALING = pa.schema(
    {
        "family_id": TEXT,
        **SETTING_TYPES,
        "config": TEXT,
        "method": TEXT,
        "primary": pa.bool_(),
        "factor": TEXT,
        "fit": TEXT,
        "start": FLOAT,
        "end": FLOAT,
        "slope": FLOAT,
        "low": FLOAT,
        "high": FLOAT,
        "k_at_start": FLOAT,
        "lack_of_fit": FLOAT,
        "curves": INT,
        "seeds": INT,
        "censored": TEXT,
        "significant": pa.bool_(),
    }
)

DERIVED_TABLES = {
    "transitions": TRANSITIONS,
    "crossings": CROSSINGS,
    "regimes": REGIMES,
    "scaling": SCALING,
    "nearest_steps": NEAREST_STEPS,
    "batch_crossings": BATCH_CROSSINGS,
    "mixtures": MIXTURES,
}
"""Tables that `analyze` overwrites."""
