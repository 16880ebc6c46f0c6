"""The weight model f(x) = φ(x)ᵀω, with five Gaussian bumps and ω ~ N(0, I)."""

import pymc as pm

import gpppl

x, y = [-1.5, 0.0, 1.2, 6.0], [0.5, -1.0, 0.8, 2.0]

with pm.Model() as model:
    f = gpppl.GP("f", x, gpppl.Bumps([-2, -1, 0, 1, 2], width=1))  # ω is f_weights.
    pm.Normal("y", f, 0.1, observed=y)

if __name__ == "__main__":
    with model:
        idata = gpppl.sample(random_seed=1)
        print(verdict := gpppl.verify(idata))
        # No bump reaches 6, so the model is sure that f(6) = 0, although it saw y = 2 there.
        print(table := gpppl.predict(idata, [0.0, 6.0]))
