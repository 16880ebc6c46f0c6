"""Ten thousand simulated readings at irregular times. A Matérn kernel on one input costs O(N)."""

import numpy as np
import pymc as pm

import gpppl

rng = np.random.default_rng(0)
t = rng.uniform(0, 1000, 10_000)
y = np.sin(t / 5) + np.sin(t / 31) + rng.normal(0, 0.5, len(t))

with pm.Model() as model:
    ls, eta = pm.LogNormal("ls", 2, 1), pm.HalfNormal("eta", 2)
    f = gpppl.GP("f", t, eta**2 * gpppl.Matern32(ls=ls))
    pm.Normal("y", f, pm.HalfNormal("sigma", 1), observed=y)

if __name__ == "__main__":
    with model:
        gpppl.explain()
        idata = gpppl.sample(250, random_seed=1)
        print(verdict := gpppl.verify(idata))
        print(table := gpppl.predict(idata, [250.0, 500.0, 750.0]))
