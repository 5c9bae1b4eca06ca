import json
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.torch


@pytest.fixture
def files(write_files, broken):
    return write_files(
        {
            "old.py": broken,
            "right.py": broken.replace(".item()", ""),
            "wrong.py": broken.replace("mean().item()", "sum()"),
            "garbled.py": "def (",
        }
    )


def test_a_right_repair_exits_0_with_its_evidence_and_scripts_that_run_alone(cli, files):
    done = cli("verify", "old.py", "right.py", "--save-snippets", "saved")
    assert done.returncode == 0, done.stderr
    assert "old.py:6:19 item-in-loss" in done.stdout
    assert re.search(r"gradient of model +incomplete +matches finite differences", done.stdout)

    assert ".item()" in (files / "saved" / "before" / "old.py").read_text()
    agrees = {}
    for side in ("before", "after"):
        script = files / "saved" / f"{side}.py"
        assert "autograd_fix" not in script.read_text()
        output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
        found, expected = re.search(r"autograd (\S+), finite differences of the old code (\S+)", output).groups()
        agrees[side] = float(found) == pytest.approx(float(expected), rel=1e-4)
    assert agrees == {"before": False, "after": True}


def test_a_wrong_repair_exits_1_and_json_says_why(cli, files):
    done = cli("verify", "old.py", "wrong.py", "--output-format", "json")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert report["verification"]["verdict"] == "rejected"
    assert report["verification"]["reason"] == "the loss changes its value"
    assert [finding["rule"] for finding in report["findings"]] == ["item-in-loss"]


def test_no_change_is_rejected(cli, files):
    done = cli("verify", "old.py", "old.py")
    assert (done.returncode, "unchanged" in done.stdout) == (1, True)


def test_a_change_to_code_without_a_fault_exits_3(cli, files):
    done = cli("verify", "right.py", "wrong.py")
    assert (done.returncode, "no known fault" in done.stdout) == (3, True)


def test_a_right_change_that_leaves_another_fault_exits_3(cli, write_files, broken):
    program = broken + "    print(out.numpy())\n"
    write_files({"old.py": program, "new.py": program.replace(".item()", "")})
    done = cli("verify", "old.py", "new.py")
    assert (done.returncode, "numpy-needs-detach" in done.stdout) == (3, True)


def test_folders_are_compared_file_by_file(cli, write_files, split_program):
    repaired = {
        "losses.py": "from moments import variance\n\n\ndef spread(out):\n    return variance(out)\n",
        "moments.py": "def variance(out):\n    return out.var()\n",
        "train.py": split_program["train.py"].replace("append(term)", "append(term.item())"),
    }
    write_files({f"old/{name}": text for name, text in split_program.items()})
    write_files({f"new/{name}": text for name, text in repaired.items()})
    done = cli("verify", "old", "new")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["old.py", "absent.py"], "absent.py: no such file or folder"),
        (["old.py", "garbled.py"], "garbled.py: syntax error"),
        (["old.py", "."], "two files or two folders"),
        (["old.py", "right.py", "--output-format", "sarif"], "text or json"),
    ],
)
def test_bad_input_is_one_line_and_exits_2(cli, files, arguments, message):
    done = cli("verify", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_a_training_loop_that_does_not_import_its_model_still_counts(cli, write_files):
    model = """\
from torch import nn
class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4)
    def terms(self, users):
        rows = self.table(users)
        return rows.sum(-1).tanh().mean(), rows.norm().item()
"""
    loop = "def run(model, loader):\n    for users in loader:\n        fit, size = model.terms(users)\n"
    loop += "        (fit + 0.1 * size).backward()\n"
    repaired = model.replace(".item()", "")
    write_files({"old/ranker.py": model, "new/ranker.py": repaired, "old/main.py": loop, "new/main.py": loop})
    done = cli("verify", "old", "new")
    assert done.returncode == 0, done.stdout
