"""Make one measurement, and print it as a line of JSON: measure.py sampling.gpppl mcycle 1."""

import json
import sys
from importlib import import_module

if __name__ == "__main__":
    measurement = sys.argv[1]
    case = sys.argv[2]
    seed = int(sys.argv[3])
    module, name = measurement.split(".")
    record = getattr(import_module(module), f"run_{name}")(case, seed)
    print(json.dumps({"what": measurement, "case": case, "seed": seed, **record}))
