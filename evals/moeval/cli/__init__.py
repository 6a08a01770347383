"""The `moeval` command."""
