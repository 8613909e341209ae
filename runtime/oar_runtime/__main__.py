"""`python -m oar_runtime`, which is `oar-run`."""

from .cli.main import main

main(prog_name="oar-run")
