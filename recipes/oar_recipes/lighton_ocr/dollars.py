r"""A repair for escaped dollars around maths: the models sometimes write `\$x\$` for `$x$`."""

import re

_LATEX = r"(?:[^$\\`\n]|\\[^$\n])++"
_SPAN = re.compile(
    rf"```.*?(?:```|\Z)|`[^`\n]++`|(?<!\\)\$\$.*?(?:\$\$|\Z)|(?<!\\)\$(?!\s){_LATEX}(?<!\s)\$"  # sound as they are
    # Not US\$5, \$5 or \$6, \$5-\$6 or \$PATH:\$HOME.
    rf"|(?<![A-Z\\])\\\$(?!\s)(?P<latex>{_LATEX})(?<!\s)\\\$(?![0-9A-Z])",
    re.DOTALL,
)
_COMMAND = re.compile(r"\\[A-Za-z]++(?:\{[^{}]*+\})?")
_PROSE = re.compile(r"</|\A[^\W\d_]{2,}+\Z|[^\W\d_]{2} [^\W\d_]|[^\W\d_] [^\W\d_]{2}")  # a tag, or words


def repair_dollars(text: str) -> str:
    """The text with the dollars around maths unescaped. Prices and code are left alone."""
    return _SPAN.sub(_repaired, text)


def _repaired(span: re.Match[str]) -> str:
    latex = span["latex"]
    if not latex or latex.count("{") != latex.count("}") or _PROSE.search(_COMMAND.sub("{}", latex)):
        return span[0]
    return f"${latex}$"
