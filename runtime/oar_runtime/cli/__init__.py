"""The `oar-run` command and its subcommands."""
