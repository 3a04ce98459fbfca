"""The diagnosis of a stored run, for scripts and notebooks."""

import html
import json
import subprocess
from typing import Any

from healthpill._program import Folder, flags_of, pass_on, program, store_flag


class Diagnosis(dict[str, Any]):
    """What `healthpill diagnose --format json` gives. It is shown as the report."""

    def __str__(self) -> str:
        return lay_out(self["report"]["headline"], self._sections())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        cell = 'style="text-align: left; vertical-align: top"'
        rows = (
            f"<tr><th {cell}>{html.escape(label)}</th><td {cell}>"
            f'<pre style="margin: 0; white-space: pre-wrap">{html.escape(text)}</pre></td></tr>'
            for label, text in ((label, "\n".join(lines)) for label, lines in self._sections())
        )
        headline = html.escape(printable(self["report"]["headline"]))
        # The classes keep MathJax away from a dollar sign.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{headline}</strong></p><table>{''.join(rows)}</table></div>"
        )

    def _sections(self) -> list[tuple[str, list[str]]]:
        def text(line: list[dict[str, Any]]) -> str:
            return printable("".join(phrase["text"] for phrase in line))

        return [(each["label"], [*map(text, each["lines"])]) for each in self["report"]["sections"]]


def diagnose(
    logdir: Folder, run: str | None = None, *, attempt: int | None = None, step: int | None = None
) -> Diagnosis:
    """With no `run`, of the one that was written to last."""
    flags = flags_of(run=run, attempt=attempt, step=step, format="json")
    result = subprocess.run(
        [program(), "diagnose", store_flag(logdir), *flags], capture_output=True
    )
    pass_on(result.stderr, has_failed=not result.stdout)
    return Diagnosis(json.loads(result.stdout))


def lay_out(headline: str, sections: list[tuple[str, list[str]]]) -> str:
    """Each section's lines stand beside its label."""
    margin = 2 + max((len(label) for label, lines in sections if lines), default=0)
    rows = [
        f"{'' if number else label:{margin}}{printable(line)}"
        for label, lines in sections
        for number, line in enumerate(lines)
    ]
    return "\n".join([printable(headline), *[""][: len(rows)], *rows])


def printable(text: str) -> str:
    """So that a name cannot steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
