"""The `leanvlm` command. `main` parses its flags, and `running` hands them to one module per subcommand."""
