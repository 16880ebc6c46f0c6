"""Run the benchmarks, each in a new process with one BLAS thread, and print Markdown tables.

Results are appended to the `--out` file as they finish, so that an interrupted run resumes.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, median_low
from typing import Any

type Record = dict[str, Any]
type Rows = Iterator[tuple[object, ...]]

REGRESSION = ("mcycle", "diabetes", "diabetes-per-input", "concrete")
CLASSIFICATION = ("ripley", "pima200", "crabs", "pima", "wdbc")
WIDE = ("hitters", "friedman40", "coregion", "sparse100")
MEDIAN_CASES = ("mcycle", "diabetes-per-input", "ripley-fixed", "wdbc-fixed")
"""Cases reported as a median of three seeds: the shortest runs and the smallest ratio."""
ROW_COUNTS = ("100", "3000")


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self.records = {
            (record["what"], record["case"], record["seed"]): record
            for record in map(json.loads, lines)
        }

    def get_record(self, measurement: str, case: str, seed: int = 1) -> Record:
        if (key := (measurement, case, seed)) not in self.records:
            print("Measuring", *key, file=sys.stderr)
            command = [sys.executable, Path(__file__).with_name("measure.py"), *map(str, key)]
            threads = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
            output = subprocess.check_output(command, env=os.environ | threads, text=True)
            with self.path.open("a") as file:
                print(line := output.splitlines()[-1], file=file)
            self.records[key] = json.loads(line)
        return self.records[key]


def compute_ess_per_second(record: Record) -> float:
    """Return 0 for a run that failed its correctness checks."""
    return 0.0 if record.get("problems") else record["ess"] / record["seconds"]


def format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def build_sampling_table(results: Results) -> Rows:
    yield "Case", "Seconds", "ESS", "ESS/s", "Peer", "Its ESS", "Its ESS/s", "Ratio"

    def build_row(
        case: str, variant: str = "gpppl", peers: tuple[str, ...] = ("nutpie",)
    ) -> tuple[Any, ...]:
        seeds = (1, 2, 3) if variant == "gpppl" and case in MEDIAN_CASES else (1,)
        runs = {
            compute_ess_per_second(record): record
            for record in (results.get_record(f"sampling.{variant}", case, seed) for seed in seeds)
        }
        median_record = runs[median_low(runs)]
        peer = max(
            (results.get_record(f"sampling.{name}", case) for name in peers),
            key=compute_ess_per_second,
        )
        label = case if variant == "gpppl" else f"{case}, {variant}"
        peer_cells = peer["what"].split(".")[1], peer["ess"], compute_ess_per_second(peer)
        return (
            label,
            median_record["seconds"],
            median_record["ess"],
            compute_ess_per_second(median_record),
            *peer_cells,
            compute_ess_per_second(median_record) / compute_ess_per_second(peer),
        )

    for group in (REGRESSION, CLASSIFICATION):
        yield from (rows := [build_row(case) for case in group])
        ratios = [record[-1] for record in rows]
        yield "**Geometric mean**", *[""] * 6, geometric_mean(ratios) if all(ratios) else 0.0
    yield build_row("pima200-per-input")
    yield from (
        build_row(f"{case}-fixed", peers=("nutpie", "blackjax")) for case in ("ripley", "wdbc")
    )
    yield build_row("births")
    if "BANANA_CSV" in os.environ:
        yield build_row("banana")
    yield build_row("series", peers=("tinygp",))
    yield from (build_row(case, "unchanged") for case in ("diabetes", "pima200", "crabs", "births"))
    yield build_row("diabetes", "marginalized")


def build_wide_table(results: Results) -> Rows:
    yield "Case", "Seconds", "ESS", "ESS/s", "nutpie's ESS", "Its ESS/s", "Ratio"
    for case in WIDE + ("votes",) * ("VOTES_JSON" in os.environ):
        ours, peer = (results.get_record(f"sampling.{name}", case) for name in ("gpppl", "nutpie"))
        rate, peer_rate = map(compute_ess_per_second, (ours, peer))
        yield case, ours["seconds"], ours["ess"], rate, peer["ess"], peer_rate, rate / peer_rate


def build_scores_table(results: Results) -> Rows:
    yield "Case", "`loo` ÷ fit", "Largest k", "`evidence` ÷ fit", "Log evidence", "By quadrature"
    quadrature = {"mcycle": -112.84, "diabetes": -492.35, "concrete": -443.98, "ripley": -88.95}
    quadrature |= {"pima200": -105.05, "crabs": -37.48, "pima": -252.53, "wdbc": -62.36}
    for case, expected in quadrature.items():
        record = results.get_record("sampling.gpppl", case)
        loo, evidence = (
            f"{record[f'{name}_seconds'] / record['seconds']:.2f}" for name in ("loo", "evidence")
        )
        estimate = f"{record['log_evidence']:.2f} ± {record['mcse']:.2f}"
        yield case, loo, f"{record['pareto_k']:.2f}", evidence, estimate, f"{expected:.2f}"


def build_startup_table(results: Results) -> Rows:
    yield "Caches", "gpppl, seconds", "`pm.gp.Marginal`, seconds", "Ratio"
    gpppl_result, peer_result = (
        results.get_record("scale.startup", library) for library in ("gpppl", "pm.gp")
    )
    for state in ("cold", "warm"):
        yield (
            state,
            gpppl_result[state],
            peer_result[state],
            peer_result[state] / gpppl_result[state],
        )


def build_large_data_table(results: Results) -> Rows:
    yield "Job", "CPU seconds", "Peak MB"
    record = results.get_record("scale.default", "50000x2")
    label = f"Default regression, 50,000 × 2 (basis check: {record['basis']})"
    yield label, record["seconds"], record["megabytes"]


def build_heldout_table(results: Results) -> Rows:
    yield "Test rows", "gpppl", "scikit-learn, default", "scikit-learn, fitted Matérn 5/2"
    for case in ("pima200", "ripley"):
        record = results.get_record("scale.heldout", case)
        yield case, *(f"{record[name]:.3f}" for name in ("gpppl", "default", "tuned"))


def build_functions_table(results: Results) -> Rows:
    yield (
        "Call",
        *(f"{int(size):,} rows: {unit}" for size in ROW_COUNTS for unit in ("seconds", "MB")),
    )
    small, large = (results.get_record("functions.all", size)["functions"] for size in ROW_COUNTS)
    for name in small:
        yield (
            name,
            *(
                cell
                for record in (small, large)
                for cell in (f"{record[name][0]:.2f}", record[name][1])
            ),
        )


if __name__ == "__main__":
    tables: dict[str, Callable[[Results], Rows]] = {
        "sampling": build_sampling_table,
        "wide": build_wide_table,
        "scores": build_scores_table,
        "startup": build_startup_table,
        "large": build_large_data_table,
        "heldout": build_heldout_table,
        "functions": build_functions_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results.jsonl"))
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    options = parser.parse_args()
    for name in options.only:
        header, *rows = tables[name](Results(options.out))
        lines = [header, ["---"] * len(header), *rows]
        print(
            *(f"| {' | '.join(map(format_cell, line))} |" for line in lines), sep="\n", end="\n\n"
        )
