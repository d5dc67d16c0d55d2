import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from gpulet.cli.main import main
from tests.migrate.samples import entries


class Outcome(NamedTuple):
    status: int
    values: dict | None
    report: str

    @property
    def differences(self):
        return dict(entry.split(": ", 1) for entry in entries(self.report, "What will differ"))

    @property
    def env(self):
        return {each["name"]: each["value"] for each in self.values.get("env", ())}


@pytest.fixture
def migrate(tmp_path, monkeypatch, capsys):
    """Runs the command on a path, text or a document; with `None`, on the cluster."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def run(given, *flags):
        if isinstance(given, str | dict):
            text, given = given if isinstance(given, str) else json.dumps(given), tmp_path / "input"
            given.write_text(text)
        file = [str(given)] if isinstance(given, Path) else []
        monkeypatch.setattr(sys, "argv", ["gpulet", "migrate", *file, *flags])
        status = main()
        printed = capsys.readouterr()
        return Outcome(status, yaml.safe_load(printed.out), printed.err)

    return run
