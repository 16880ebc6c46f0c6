"""Carbon dioxide at Mauna Loa since 1980: a trend, a slowly changing season, and short swings."""

import numpy as np
import pymc as pm

import gpppl

co2 = gpppl.load_dataset("co2").query("date >= '1980'")
years = co2["date"].dt.year + (co2["date"].dt.month - 0.5) / 12

with pm.Model() as model:
    trend = pm.LogNormal("trend_eta", 3.5, 0.7) ** 2 * gpppl.ExpQuad(ls=50)
    shape = gpppl.Periodic(period=1, ls=pm.LogNormal("season_ls", -0.5, 0.5))
    season = pm.LogNormal("season_eta", 1, 0.7) ** 2 * shape * gpppl.ExpQuad(ls=90)
    swings = pm.HalfNormal("swing_eta", 1) ** 2 * gpppl.Matern32(ls=pm.LogNormal("swing_ls", 0, 1))
    f = gpppl.GP("f", years, trend + season + swings, mean=350)
    pm.Normal("co2", f, pm.HalfNormal("sigma", 0.5), observed=co2["co2"])

if __name__ == "__main__":
    with model:
        idata = gpppl.sample(500, random_seed=1)
        print(verdict := gpppl.verify(idata))
        months = 2001 + (np.arange(12) + 0.5) / 12
        print(table := gpppl.predict(idata, months, term="periodic_expquad_2"))  # The season alone.
