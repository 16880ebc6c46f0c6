"""Every public name documents its parameters, and its examples run."""

import doctest
import inspect
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import gpppl


def get_parameter_names(public):
    if inspect.isclass(public) and (inspect.isabstract(public) or issubclass(public, Warning)):
        return []
    return list(inspect.signature(public).parameters)


@pytest.mark.parametrize("name", gpppl.__all__)
def test_docstring_describes_signature(name):
    public = getattr(gpppl, name)
    text = inspect.getdoc(public)
    section = re.search(r"^Parameters\n-+\n(.*?)(?=^\w[\w ]*\n-+$|\Z)", text, re.M | re.S)
    headers = re.findall(r"^(\S[^:\n]*)", section[1], re.M) if section else []
    documented = {part.strip(" *") for header in headers for part in header.split(",")}
    assert documented == set(get_parameter_names(public))
    if inspect.isfunction(public) and public.__annotations__["return"] is not None:
        assert "\nReturns\n-------\n" in text


@pytest.mark.filterwarnings("ignore::gpppl.ConvergenceWarning")
@pytest.mark.parametrize("name", gpppl.__all__)
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"gpppl": gpppl, "np": np, "pd": pd, "pm": pm}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(getattr(gpppl, name), name, globs=namespace):
        runner.run(test)
    plt.close("all")
    assert runner.tries > 0
    assert runner.failures == 0
