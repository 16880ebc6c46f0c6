"""Predict cadmium at the Jura test sites from the other metals: python benchmarks/jura.py CSV.

The table has the columns xloc, yloc, cd, ni, zn and test. Requeima et al. (2019) give a mean
absolute error of 0.574 for one GP, and 0.460 for a coregional model of rank 2, or 0.411 on logs.
"""

import argparse

import numpy as np
import pandas as pd
from clock import get_cpu_seconds

import gpppl

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--log", action="store_true", help="fit logarithms, and predict medians")
    options = parser.parse_args()
    table = pd.read_csv(options.path)
    is_test = table["test"] == 1
    X = table[["xloc", "yloc"]]
    Y = table[["cd", "ni", "zn"]].assign(cd=table["cd"].mask(is_test))
    model = gpppl.regression(X, np.log(Y) if options.log else Y)
    idata = gpppl.sample(model=model, random_seed=1)
    means = gpppl.predict(idata, X[is_test], output="cd")["y_mean"]
    error = np.abs((np.exp(means) if options.log else means) - table["cd"][is_test]).mean()
    print(idata.posterior["coregion_correlation"].mean(("chain", "draw")).to_pandas().round(2))
    print(f"Mean absolute error {error:.3f}, in {get_cpu_seconds():.0f} CPU seconds.")
