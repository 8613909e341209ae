"""The languages that a code fence may name. Renderers run or draw some, so no unknown one is passed on."""

_HIGHLIGHTED = """
    ada asm assembly awk bash bat bc c c# c++ ceylon clojure cmake cobol console cpp crystal cs csharp css
    csv cuda cython d dart dc diff dockerfile elixir erlang f# forth fortran go graphql groovy haskell haxe
    html http ini java javascript js json jsx julia kotlin lisp lua makefile markdown matlab md moonscript
    nim objective-c objectivec ocaml octave pascal perl php plaintext powershell prolog protobuf py python r
    racket ruby rust sas scala scheme scss sh shell sml solidity sql swift tcl text toml ts tsx txt
    typescript vb vba verilog vhdl visualbasic xml yaml yml zig zsh
"""
_INTERPRETED = """
    asciimath dot geojson graphviz katex latex math mermaid plantuml stl svg tex tikz topojson vega vega-lite
"""
_SHOWN_AS = {name: name for name in _HIGHLIGHTED.split()} | dict.fromkeys(_INTERPRETED.split(), "text")


def fence_language(name: str) -> str:
    """What a fence may say for a language. Empty if `name` is not known as one."""
    return _SHOWN_AS.get(name.strip().lower(), "")
