# %% [markdown]
# # Case study: three classes
#
# Can a penguin's species be told from its bill's depth and its body mass? With more than two
# labels, each label gets a latent function. The softmax turns their values into probabilities: each
# label's is proportional to the exponential of its function.

# %%
import pandas as pd

import gpppl

penguins = gpppl.load_dataset("penguins")[::4]
X = penguins[["bill_depth_mm", "body_mass_g"]]
model = gpppl.classification(X, penguins["species"])
idata = gpppl.sample(500, model=model, random_seed=1, progressbar=False)
print((verdict := gpppl.verify(idata)).status)

# %% [markdown]
# "pass" says that the draws follow this model's posterior. Gentoos, which are heavy and have
# shallow bills, are separate from the rest. Adélies and chinstraps overlap.

# %%
figure = gpppl.plot_fit(idata)

# %% [markdown]
# The lengthscales `ls` are the changes in each measurement over which the functions change. The
# amplitude `eta` is their sd, in log odds. One class is separable, so the data favour a large
# amplitude, and only its prior bounds it.

# %%
figure = gpppl.plot_priors(idata)

# %% [markdown]
# `p[label]` is the probability that a new penguin has that label. The first one below is almost
# certainly a gentoo. For the second, the model says that these measurements can't decide.

# %%
new_penguins = pd.DataFrame({"bill_depth_mm": [14.5, 18.5], "body_mass_g": [5200, 3700]})
table = gpppl.predict(idata, new_penguins).filter(like="p[")
print(table.round(2))
