"""Repairs for the slips that MinerU makes in LaTeX. None of them deletes a symbol."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(\\[bB]igg?[lmr]?) ?\{ ?([()\[\]|/]|\\[{}|]|\\[lr](?:angle|floor|ceil|vert|Vert)) ?\}", r"\1\2 "),
        (r"\\coloneqq(?![A-Za-z])", ":="),
        (r"\\eqqcolon(?![A-Za-z])", "=:"),
        (r"(\\(?:cong|times|subset|to(?!p)|in(?![tf])))(?=[A-Za-z](?![A-Za-z]))", r"\1 "),  # \inA
        (r"(?<!\\)_{3,}+", r"\\_\\_\\_"),  # a blank to fill in
        (r"(?<!\\)_\s*+\{(?:[^{}]|\{[^{}]*+\})*+\}(?=\s*+_)", r"\g<0>{}"),  # a second subscript
    )
]
_TOKEN = re.compile(r"\\(?:begin|end)\s*+\{[A-Za-z*]++\}|\\[A-Za-z]++|\\?.", re.DOTALL)
_TAG = re.compile(r"\\tag\*?\s*+\{([^{}]*+)\}")


@dataclass
class _Scope:
    closing: str  # a brace or an \end, or nothing for the whole formula
    lefts: int = 0  # those in the current cell that still lack a \right

    def end_cell(self) -> str:
        missing, self.lefts = self.lefts, 0
        return "\\right." * missing


def repair(latex: str) -> str:
    """A formula with misspelt commands mended, and its braces and environments balanced."""
    for pattern, replacement in _RESPELLINGS:
        latex = pattern.sub(replacement, latex)
    return _balanced(latex).strip()


def stack(lines: Sequence[str]) -> str:
    """Several formulas as one. A formula may have one tag only, and none inside an array."""
    tags = [tag[0] for line in lines for tag in _TAG.finditer(line)]
    rows = [_TAG.sub("" if len(tags) == 1 else r"\\quad (\1)", line).strip() for line in lines]
    array = "\\begin{array}{l} " + " \\\\ ".join(rows) + " \\end{array}"
    return f"{array} {tags[0]}" if len(tags) == 1 else array


def _balanced(latex: str) -> str:
    r"""Pair up braces and environments, and \left with \right within each cell of each of those."""
    scopes, parts = [_Scope("")], []
    for token in _TOKEN.findall(latex):
        if token.startswith(("\\begin", "\\end")):
            token = "".join(token.split())
        if token == "{" or token.startswith("\\begin{"):
            scopes.append(_Scope("}" if token == "{" else token.replace("begin", "end", 1)))
        elif token == "}" or token.startswith("\\end{"):
            if token == "}" and scopes[-1].closing != "}":
                continue
            while len(scopes) > 1:  # an \end also closes the braces that were left open within it
                scope = scopes.pop()
                parts.append(scope.end_cell() + scope.closing)
                if token == "}" or scope.closing != "}":
                    break
            continue
        elif token in ("&", "\\\\"):
            parts.append(scopes[-1].end_cell())
        elif token == "\\left":
            scopes[-1].lefts += 1
        elif token == "\\right" and scopes[-1].lefts:
            scopes[-1].lefts -= 1
        elif token == "\\right":
            parts.append("\\left.")
        parts.append("" if token == "\\" else token)  # a last backslash would escape what is added
    return "".join([*parts, *(scope.end_cell() + scope.closing for scope in reversed(scopes))])
