"""Simulated cases by age, with a rate that is a GP and a known exposure."""

import numpy as np
import pymc as pm

import gpppl

rng = np.random.default_rng(0)
age, person_years = np.arange(20, 80), rng.uniform(200, 2000, 60)
cases = rng.poisson(person_years * 0.01 * np.exp(np.sin(age / 10)))

with pm.Model() as model:
    exposure = pm.Data("exposure", person_years)
    ls, eta = pm.LogNormal("ls", 3, 0.7), pm.HalfNormal("eta", 1.5)
    f = gpppl.GP("f", age, eta**2 * gpppl.Matern52(ls=ls), mean=pm.Normal("level", -4, 2))
    pm.Poisson("cases", exposure * pm.math.exp(f), observed=cases)

if __name__ == "__main__":
    with model:
        idata = gpppl.sample(500, random_seed=1)
        print(verdict := gpppl.verify(idata))
        print(table := gpppl.predict(idata, [30, 47, 70], data={"exposure": 1000.0}))
