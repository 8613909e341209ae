"""Model output made safe to render as Markdown.

No rule here depends on how a renderer pairs up backticks or dollars. Whatever it makes of those, the
result holds no tag, link, link definition or code fence that the model wrote. Every pattern stops at
the next character that could start another match, which keeps the work linear.
"""

import html
import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # these can drive a terminal

# `<` that could open a tag or an autolink, `&` that starts an entity, and the joint of a link.
_ACTIVE = r"(?P<angle><(?![\s\d=])|<(?=[^\s<>@]*+@))|(?P<entity>&(?=#?\w++;))|(?P<link>(?<=\])[(:])"
_LATEX = r"(?:[^$\\`\n]|\\[^`\n])++"
# Dollars mean maths when they hug it and no digit follows, so "$5 or $6" is text.
_MATHS = rf"(?<!\\)\$(?![\s$])(?P<maths>{_LATEX})(?<!\s)\$(?!\d)"

_IN_TEXT = re.compile(rf"{_MATHS}|{_ACTIVE}|(?P<marks>[\\`*~]|\$\$++|(?<![^\W_])_|_(?![^\W_]))")
_IN_MARKDOWN = re.compile(
    rf"\\(?P<escaped_angle><)|(?P<escaped>\\[^\w\s])|(?<!`)`(?P<code>[^`\n]++)`(?!`)"
    rf"|<(?P<tag>su[bp])>(?P<inner>[^<>`\n]*+)</(?P=tag)>"
    rf"|{_MATHS}|(?<!\\)(?P<dollars>\$\$|\$ )(?P<loose_maths>{_LATEX})(?:\$\$|(?<= )\$(?!\d))"
    rf"|{_ACTIVE}|(?P<marks>`|~{{3,}}+|\$\$++)"
)
_BLOCK_MARK = re.compile(r"(?:\d{1,9}(?=[.)](?: |$))|(?=[#>]|[-+](?: |$)|-[- ]*$|\[[ xX]\]))")
# MathJax and KaTeX commands that reach outside the formula: links, pictures, attributes and extensions.
_WEB_COMMAND = re.compile(
    r"\\(?=(?:href|url|includegraphics|html[A-Za-z]+|class|cssId|style|data|require|mmlToken)(?![A-Za-z]))"
)


def printable(text: str) -> str:
    """Text with plain line ends and no control characters."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n").replace("\r", "\n"))


def escape_text(text: str) -> str:
    """Plain text as one line of Markdown that shows it. Only `$maths$` keeps a meaning."""
    return _IN_TEXT.sub(_escape, " ".join(printable(text).split()))


def escape_paragraph(text: str) -> str:
    """As escape_text, for the start of a block, where `#`, `-` or `1.` would mean something."""
    line = escape_text(text)
    mark = _BLOCK_MARK.match(line)
    return f"{mark[0]}\\{line[mark.end() :]}" if mark else line


def sanitize_markdown(line: str) -> str:
    """A line that the model wrote as Markdown. Emphasis, code, maths, <sub> and <sup> keep their meaning."""
    return _IN_MARKDOWN.sub(_escape, printable(line))


def sanitize_latex(latex: str) -> str:
    """The same formula, with spaces that LaTeX ignores wherever Markdown or HTML would see markup."""
    latex = _WEB_COMMAND.sub(r"\\backslash ", printable(latex))
    latex = re.sub(r"<(?=\S)|\](?=[(:])|\$(?=\$)", r"\g<0> ", latex)
    lines = (line.strip() for line in latex.split("\n"))
    return "\n".join("{}" + line if line.startswith(("```", "~~~")) else line for line in lines if line)


def _escape(match: re.Match[str]) -> str:
    text = match[0]
    match match.lastgroup:
        case "maths" | "loose_maths" as group:
            latex = sanitize_latex(match[group])
            return f"${latex}$" if latex and not latex.endswith("\\") else _show(text)
        case "angle" | "escaped_angle":
            return "&lt;"
        case "entity":
            return "&amp;"
        case "link" | "marks":
            return "".join("\\" + character for character in text)
        case "code" if re.search(r"<|\][(:]", text):
            return f"<code>{_show(match['code'])}</code>"
        case "inner":
            return f"<{match['tag']}>{_show(match['inner'])}</{match['tag']}>"
    return text


def _show(text: str) -> str:
    """Entities mean the same in Markdown and in HTML, so these hold wherever the text ends up."""
    return re.sub(r"[\\*_~$|\[\]]", lambda mark: f"&#{ord(mark[0])};", html.escape(text, quote=False))
