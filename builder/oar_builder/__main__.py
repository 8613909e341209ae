"""`python -m oar_builder`, which is `oar-build`."""

from .cli import main

main(prog_name="oar-build")
