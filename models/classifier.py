"""A penguin's sex from two measurements: y ~ Bernoulli(sigmoid(f))."""

import pandas as pd
import pymc as pm

import gpppl

penguins = gpppl.load_dataset("penguins")[::2]
X = penguins[["bill_depth_mm", "body_mass_g"]]

with pm.Model() as model:
    ls, eta = pm.LogNormal("ls", 0.5, 0.7), pm.LogNormal("eta", 1, 0.7)
    f = gpppl.GP("f", X, eta**2 * gpppl.ExpQuad(ls=ls * X.std().to_numpy()))
    pm.Bernoulli("is_male", logit_p=f, observed=penguins["sex"] == "male")

if __name__ == "__main__":
    with model:
        idata = gpppl.sample(500, random_seed=1)
        print(verdict := gpppl.verify(idata))
        birds = pd.DataFrame({"bill_depth_mm": [17.0, 20.0], "body_mass_g": [3200, 4400]})
        print(table := gpppl.predict(idata, birds))
