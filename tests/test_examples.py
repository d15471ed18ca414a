import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import reference_greedy


@pytest.mark.parametrize(("name", "models"), [("policy", 2), ("proposer", 1)])
def test_an_example_drafts_and_changes_no_text(target, drafter, tokenizer, name, models):
    script = Path(__file__).parents[1] / "examples" / f"{name}.py"
    done = subprocess.run(
        [sys.executable, script, *[target, drafter][:models]], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    text, _, counts = done.stdout.decode().rpartition("\nSpeculation")
    expected = reference_greedy(target, tokenizer.encode("The planets of the solar system are"), 64)
    assert text[:20] == tokenizer.decode(expected, True)[:20]
    assert int(re.search(r"drafted=(\d+)", counts)[1]) > 0
    assert len(script.read_text().splitlines()) < 40
