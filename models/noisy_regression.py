"""The Nile's yearly flow: a rough function of time, plus normal noise."""

import pymc as pm

import gpppl

nile = gpppl.load_dataset("nile")

with pm.Model(coords={"year": nile["year"]}) as model:
    ls, eta = pm.LogNormal("ls", 3, 1), pm.HalfNormal("eta", 300)
    level = pm.Normal("level", 1000, 300)
    f = gpppl.GP("f", nile["year"], eta**2 * gpppl.Matern12(ls=ls), mean=level, dims="year")
    pm.Normal("volume", f, pm.HalfNormal("sigma", 200), observed=nile["volume"], dims="year")

if __name__ == "__main__":
    with model:
        idata = gpppl.sample(random_seed=1)
        print(verdict := gpppl.verify(idata))
        print(table := gpppl.predict(idata, [1885, 1930]))
