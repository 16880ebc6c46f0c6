"""Interpolate a function that is observed exactly, such as a simulator's output."""

import numpy as np
import pymc as pm

import gpppl

x = np.linspace(0, 6, 9)

with pm.Model() as model:
    ls, eta = pm.LogNormal("ls", 0, 1), pm.HalfNormal("eta", 5)
    gpppl.GP("f", x, eta**2 * gpppl.Matern52(ls=ls), observed=x * np.sin(x))

if __name__ == "__main__":
    with model:
        idata = gpppl.sample(random_seed=1)
        print(verdict := gpppl.verify(idata))
        print(table := gpppl.predict(idata, [3.0, 3.4]))  # 3.0 was observed, so its sd is zero.
