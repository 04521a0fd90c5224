from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import comodal

WIDTHS = {"gene": 12, "lipid": 8, "protein": 6}


@pytest.fixture(scope="session")
def study():
    """Three tables in unlike units, and their space. Column i of each measures the factor i, for i < 2."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((260, 2))
    train, test = {}, {}
    for name, width in WIDTHS.items():
        values = rng.standard_normal((260, width))
        values[:, :2] = factors + [0.2, 0.6] * values[:, :2]
        table = pl.DataFrame(50 + values * np.arange(1, width + 1), [f"{name}{i}" for i in range(width)])
        table = table.insert_column(0, pl.Series("id", [f"s{i}" for i in range(260)]))
        train[name], test[name] = table[:160], table[160:]
    train["protein"] = train["protein"][30:]
    return SimpleNamespace(train=train, test=test, space=comodal.fit(train, method="linear", dim=5))
