"""The findings as plain text, in the order of the report."""

import textwrap
from collections.abc import Iterable

import pandas as pd

from gpppl.reporting.findings import Findings

_LINE_WIDTH = 100
_MAX_TABLE_ROWS = 8


def format_findings(findings: Findings) -> str:
    """Return what was learned, whether to believe it, and the comparison of several models."""
    leader = findings.leader
    blocks = [_wrap_lines(findings.conclusion)]
    blocks += [_format_table(x) for x in (leader.effect_table, leader.coefficient_table) if len(x)]
    answer_lines = []
    for answer in findings.answers:
        first_reason, *other_reasons = answer.reasons
        answer_lines.append(_wrap_lines([f"{answer.question}: {answer.word}. {first_reason}"]))
        answer_lines += [_wrap_lines([f"  {reason}"]) for reason in other_reasons]
    blocks.append("\n".join(answer_lines))
    if len(findings.assessments) > 1:
        numbers = {name: number for number, name in enumerate(findings.assessments, 1)}
        table = findings.formatted_comparison.drop(columns="Log evidence")
        table = table.rename(index=lambda name: f"{numbers[name]}. {name}")
        blocks.append(_format_table(table, len(table)))
    blocks.append(_wrap_lines(findings.caveats))
    return "\n\n".join(filter(None, blocks))


def _wrap_lines(sentences: Iterable[str]) -> str:
    wrapper = textwrap.TextWrapper(
        _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    return "\n".join(map(wrapper.fill, sentences))


def _format_table(table: pd.DataFrame, max_rows: int = _MAX_TABLE_ROWS) -> str:
    """Return left-aligned columns under their names."""
    shown = table[:max_rows]
    rows = [[table.index.name, *table.columns], *map(list, shown.itertuples(name=None))]
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
    if omitted_count := len(table) - len(shown):
        lines.append(f"… and {omitted_count:,} more in the report")
    return "\n".join(lines)
