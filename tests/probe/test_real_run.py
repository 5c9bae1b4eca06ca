"""`--run`. Most tests fork this process for each run, which spares them the import of torch."""

import gc
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from autograd_fix.probe import scratch_copy
from autograd_fix.probe.trial import Stage
from autograd_fix.sources.source import Source
from autograd_fix.sources.workspace import Workspace
from autograd_fix.verify.real_run import verify_by_running
from autograd_fix.verify.verdict import Verdict

pytestmark = [pytest.mark.torch, pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")]

CASES = Path(__file__).parents[2] / "fixtures/cases"
BODY = """
    history = []
    for step in range(1000):
        output = model(x)
        spread = output.var()
        loss = F.mse_loss(output, y) / output.detach().std() + spread.item()
        update(loss, optimizer)
        history.append(loss.item())
        print(history[-1])
"""
RIGHT = ("spread.item()", "spread")


@pytest.fixture
def forking(monkeypatch):
    import torch._dynamo

    from autograd_fix.probe.observer import process, scratch

    def run(stage, orders):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        error = None
        try:
            gc.freeze()
            (stage.scratch / "stderr").touch()
            sys.stdout = (stage.scratch / "stdout").open("w", buffering=1)
            os.chdir(stage.copy)
            sys.path.insert(0, str(stage.copy))
            sys.argv = stage.command.split()[1:]
            torch.set_num_threads(1)
            scratch.confine(orders["rehearsal"], orders["folder"])
            process.attach(orders)
            try:
                runpy.run_path(str(stage.copy / sys.argv[0]), run_name="__main__")
            except BaseException as caught:
                error = caught
            process._current().finish(error)
        finally:
            os._exit(isinstance(error, Exception))

    monkeypatch.setattr(Stage, "_run", run)


def judge(path, *replacements, **options):
    text = path.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    return verify_by_running(
        "python train.py", path.parent, Workspace(), Workspace([Source(path, text)]), [], **options
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("replacements", "verdict", "reason"),
    [
        ([RIGHT], Verdict.VERIFIED, ""),
        ([("spread.item()", "float(spread)")], Verdict.REJECTED, "shows item-in-loss"),
        ([("spread.item()", "2 * spread")], Verdict.REJECTED, "changes the value of the loss"),
        ([("spread.item()", "spread.missing")], Verdict.REJECTED, "AttributeError"),
        ([RIGHT, ("output.detach()", "output")], Verdict.REJECTED, "removes a `.detach()`"),
        ([RIGHT, ("append(loss.item())", "append(loss)")], Verdict.REJECTED, "stays in memory"),
        ([RIGHT, ("print(history[-1])", "print(loss)")], Verdict.REJECTED, "prints a tensor"),
        ([RIGHT, ("lr=0.05", "lr=0.01")], Verdict.REJECTED, "learning rate"),
        ([RIGHT, ("model.parameters()", "model[2].parameters()")], Verdict.REJECTED, "`model.0.weight` learned before"),
        ([("spread.item()", "(spread + spread.detach()) / 2")], Verdict.INCONCLUSIVE, "stops a gradient"),
        ([RIGHT, ("output.var()", "output.var(); spread.register_hook(torch.neg)")], Verdict.INCONCLUSIVE, "itself"),
        (
            [RIGHT, ("history.append(loss.item())", "history[:] = [loss.item()]; kept = loss")],
            Verdict.INCONCLUSIVE,
            "keeps",
        ),
        ([("history = []", "history = list()")], Verdict.INCONCLUSIVE, "does not show the fault"),
    ],
)
def test_verdicts(forking, program, replacements, verdict, reason):
    found = judge(program(BODY), *replacements)
    assert found.verdict is verdict, found.reason
    assert reason in found.reason


def test_no_wrong_repair_of_a_cut_is_verified(forking, tmp_path):
    names = ("a2c-values-floattensor", "training-step-alignment-float")
    for case in (CASES / name for name in names):
        tree = Path(shutil.copytree(case / "before", tmp_path / case.name))
        shutil.copy(case / "drive.py", tree)
        for repair in (case / "after", *case.glob("wrong-*")):
            new = Workspace(Source(tree / path.name, path.read_text()) for path in repair.glob("*.py"))
            found = verify_by_running("python drive.py", tree, Workspace(), new, [])
            assert (found.verdict is Verdict.VERIFIED) == (repair.name == "after"), (repair, found.reason)


def test_lines_that_never_run_prove_nothing(forking, program):
    path = program("\n    def unused(spread):\n        return 1 + float(spread)\n" + BODY)
    found = judge(path, ("float(spread)", "spread"), snippets_verified=True)
    assert (found.verdict, found.reason) == (Verdict.INCONCLUSIVE, "the command never reached the repaired lines")
    partly = judge(path, RIGHT, ("float(spread)", "spread"))
    assert (partly.verdict, partly.reason) == (
        Verdict.INCONCLUSIVE,
        "the command did not reach train.py:21, which the repair changes",
    )


def test_a_helper_that_now_returns_a_tensor_needs_more_than_a_run(forking, program):
    helper = "\n    def measure(output):\n        value = output.var().item()\n        return value\n"
    path = program(helper + BODY.replace("spread.item()", "measure(output)"))
    found = judge(path, ("var().item()", "var()"))
    assert found.verdict is Verdict.INCONCLUSIVE
    assert "`measure` now returns a tensor" in found.reason
    assert judge(path, ("var().item()", "var()"), snippets_verified=True).verdict is Verdict.VERIFIED


def test_a_program_that_ignores_the_seed_is_not_blamed_on_the_repair(forking, program):
    # Spread over orders of magnitude, so that two runs do not agree by chance.
    path = program("\n    y = y + 10 ** np.random.default_rng().uniform(1, 9)" + BODY)
    found = judge(path, RIGHT)
    assert found.verdict is Verdict.INCONCLUSIVE
    assert "from run to run" in found.reason


def test_the_real_tree_is_not_written_even_through_links(forking, program, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch_copy, "_LARGEST_FILE", 100)
    for name in ("best.pt", "train.log", "small.txt", "stale.bin"):
        (tmp_path / name).write_bytes(b"x" * (10 if name == "small.txt" else 1000))
    path = program(f"""
    import os, shutil, pytest
    assert os.path.islink("best.pt")
    torch.save(model.state_dict(), "best.pt")
    with open("train.log", "a") as log:
        log.write("y")
    assert os.path.getsize("train.log") == 1001
    open("small.txt", "w").close()
    os.remove("stale.bin")
    for change in (os.remove, shutil.rmtree, lambda file: open(file, "w"), lambda file: torch.save(1, file)):
        with pytest.raises(PermissionError):
            change({str(tmp_path / "small.txt")!r})
    {BODY}""")
    before = contents(tmp_path)
    found = judge(path, RIGHT)
    assert found.verdict is Verdict.VERIFIED, found.reason
    assert contents(tmp_path) == before


def test_apply_with_a_real_command(cli, program, tmp_path):
    path = program(BODY.replace("history = []", 'history = []; open("made.txt", "w").close()'))
    done = cli("apply", "--yes", "--run", "python train.py", "train.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "`python train.py` for 6 steps" in done.stdout
    assert "gradient, moved" in done.stdout
    assert "spread.item()" not in path.read_text()
    assert not (tmp_path / "made.txt").exists()


def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    tree, temporary, pids = tmp_path / "tree", tmp_path / "temporary", tmp_path / "pids"
    tree.mkdir()
    temporary.mkdir()
    (tree / "train.py").write_text(f"""\
import os, subprocess, sys, time
wait = [sys.executable, "-c", "import time; time.sleep(100)"]
children = [subprocess.Popen(wait, start_new_session=apart) for apart in (False, True)]
with open({str(pids)!r} + ".part", "w") as file:
    print(os.getpid(), *(child.pid for child in children), file=file)
os.rename(file.name, {str(pids)!r})
time.sleep(100)
""")
    caller = f"""\
import signal
from pathlib import Path
from autograd_fix.sources.workspace import Workspace
from autograd_fix.verify.real_run import verify_by_running
signal.signal(signal.SIGINT, signal.default_int_handler)
verify_by_running({sys.executable + " train.py"!r}, Path.cwd(), Workspace(), Workspace(), [])
"""
    with subprocess.Popen(
        [sys.executable, "-c", caller], cwd=tree, env=os.environ | {"TMPDIR": str(temporary)}
    ) as parent:
        wait_until(pids.exists)
        parent.send_signal(signal.SIGINT)
    for pid in pids.read_text().split():
        wait_until(lambda pid=pid: not is_running(pid))
    assert list(temporary.iterdir()) == []


def is_running(pid):
    try:
        return Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
