"""The command line's entry point, for click's `CliRunner`. Tests take it from here, wherever it lives."""

from taskmem._cli.app import app

__all__ = ["app"]
