import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from lsp_programs import CALLER, LOSSES

ROOT = Path(__file__).parents[2]
CONFIGURATION = ROOT / "editors" / "neovim" / "autograd_fix.lua"


def test_the_manual_shows_the_configuration_that_is_tested():
    assert CONFIGURATION.read_text() in (ROOT / "docs" / "editors.md").read_text(encoding="utf-8")


@pytest.mark.torch
@pytest.mark.skipif(not shutil.which("nvim"), reason="nvim is not on PATH")
def test_neovim_applies_a_quick_fix_over_two_files(write_files):
    losses = LOSSES.replace("return", "name = '🔥é'; return").replace("\n", "\r\n")
    folder = write_files({"measures.py": losses, "train.py": CALLER, "pyproject.toml": ""})
    homes = {f"XDG_{kind}_HOME": str(folder / ".home") for kind in ("CONFIG", "DATA", "STATE", "CACHE")}
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    driver = Path(__file__).with_name("take_quick_fix.lua")
    run = subprocess.run(
        ["nvim", "--headless", "-u", CONFIGURATION, "-l", driver, "measures.py"],
        env={**os.environ, **homes, "PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    underlined, chosen = run.stdout.splitlines()
    assert underlined == "(guess - target).abs().mean().item()"
    assert "(verified on " in chosen
    assert (folder / "measures.py").read_bytes().decode() == losses.replace(".item()", "")
    assert (folder / "train.py").read_text() == CALLER.replace("round(distance,", "round(distance.item(),")
