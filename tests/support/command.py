"""The command line, called from a test."""

import json
from importlib.metadata import version

from click.testing import CliRunner

from easydub_store.cli import cli

SEPARATE_STDERR = {"mix_stderr": False} if version("click").startswith("8.1.") else {}  # later ones always keep it


class Cli:
    """Runs a command in this process. A traceback fails the test."""

    def run(self, *arguments, stdin=None):
        return CliRunner(**SEPARATE_STDERR).invoke(cli, list(map(str, arguments)), input=stdin, catch_exceptions=False)

    def __call__(self, *arguments, stdin=None):
        result = self.run(*arguments, stdin=stdin)
        assert result.exit_code == 0, result.output
        return result

    def rows(self, *arguments):
        return json.loads(self(*arguments, "--format", "json").stdout)

    def error(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code != 0, result.output
        assert result.stdout == ""
        return result.stderr
