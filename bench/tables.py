"""Markdown tables."""

import click


def table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        click.echo("| " + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    click.echo()


def versus(mine, theirs):
    """Both are milliseconds."""
    return f"{mine / theirs:.2f} times ({mine:.1f} against {theirs:.1f} ms)"
