"""The examples print what the manual shows."""

import runpy
import sys

import pytest

from tests.support import REPOSITORY
from tests.support.docs import code_block

EXAMPLES = REPOSITORY / "examples/frameworks"


@pytest.mark.parametrize("name", ["langgraph_agent.py", "openai_agent.py", "pydantic_agent.py"])
def test_an_example(name, ledger, monkeypatch, capsys, caplog):
    monkeypatch.setenv("ATTESTREAM_NAMESPACE", ledger.namespace)
    monkeypatch.syspath_prepend(EXAMPLES)
    sys.modules.pop("stage", None)  # importing it points the frameworks at its model
    runpy.run_path(str(EXAMPLES / name))
    assert capsys.readouterr().out == code_block("docs/frameworks.md", "text", "The examples")
    assert "Error in" not in caplog.text
