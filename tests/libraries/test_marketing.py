"""PyMC-Marketing's own `fit`, predictions, saving and loading, inside `tracekit.pymc_sampler`."""

import numpy as np
import pandas as pd
import xarray as xr
from agreement import assert_agree, group_of
from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation

import tracekit
from support import assert_same_bits

FIT = {"draws": 600, "tune": 500, "chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}


def weekly_sales(weeks=60):
    random = np.random.default_rng(0)
    spend = pd.DataFrame(random.gamma(2, 1, (weeks, 2)), columns=["tv", "radio"])
    spend["price"] = random.normal(size=weeks)
    spend["week"] = pd.date_range("2024-01-01", periods=weeks, freq="W-MON")
    sales = 3 + 2 * np.tanh(spend.tv / 2) + np.tanh(spend.radio / 3) - 0.3 * spend.price
    return spend, pd.Series(sales + random.normal(0, 0.3, weeks), name="y")


def media_mix_model():
    return MMM(
        date_column="week",
        channel_columns=["tv", "radio"],
        control_columns=["price"],
        adstock=GeometricAdstock(l_max=4),
        saturation=LogisticSaturation(),
    )


def predictions(model, spend):
    drawn = model.sample_posterior_predictive(spend, combined=False, random_seed=2)
    return xr.Dataset({"y": drawn["y"].transpose("chain", "draw", ...)})


def test_fit_predictions_saving_and_loading_agree_with_the_stock_sampler(tmp_path):
    (spend, sales), model, stock = weekly_sales(), media_mix_model(), media_mix_model()
    with tracekit.pymc_sampler(tmp_path / "run.zarr") as traces:
        model.fit(spend, sales, **FIT, target_accept=0.95)
    stock.fit(spend, sales, **FIT, target_accept=0.95)
    assert type(model.idata) is type(stock.idata)
    assert "channel_contribution" not in traces[0].posterior
    assert_agree(group_of(model.idata, "posterior"), group_of(stock.idata, "posterior"))
    for group in ("observed_data", "constant_data"):
        xr.testing.assert_equal(group_of(model.idata, group), group_of(stock.idata, group))

    model.save(str(tmp_path / "saved.nc"))
    loaded = MMM.load(str(tmp_path / "saved.nc"))
    assert_same_bits(group_of(model.idata, "posterior"), group_of(loaded.idata, "posterior"))
    expected = predictions(stock, more_tv := spend.assign(tv=2 * spend.tv))
    assert_agree(predictions(model, more_tv), expected)
    assert_agree(predictions(loaded, more_tv), expected)
