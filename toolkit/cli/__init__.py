"""The `leanvlm` command: one module per subcommand."""
