"""The `litekiln` command: one file for each subcommand."""
