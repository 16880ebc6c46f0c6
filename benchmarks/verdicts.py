"""The rates at which `verify` passes exact draws and fails draws with injected faults."""

from collections import Counter

from verdict_cases import FAULTS, build_one_mode_case, build_two_mode_case

import gpppl


def get_verdict_status(fault: str, seed: int) -> str:
    """Odd seeds give autocorrelated, longer chains, so that every run has an ESS near 1,000."""
    case = build_two_mode_case() if fault == "mode" else build_one_mode_case()
    draws = case.simulate_draws(seed, fault, *((0.6, 1000) if seed % 2 else (0.0, 250)))
    return gpppl.verify(draws, model=case.model).status


if __name__ == "__main__":
    print("| Fault | Pass | Inconclusive | Fail |\n|---|---|---|---|")
    for fault in ("", *FAULTS):
        counts = Counter(get_verdict_status(fault, seed) for seed in range(100 if fault else 200))
        row = fault or "none", counts["pass"], counts["inconclusive"], counts["fail"]
        print("", *row, "", sep=" | ", flush=True)
