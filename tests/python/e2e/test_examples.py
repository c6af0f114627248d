"""The examples and the wheel, as users meet them."""

import re
import shutil
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from helpers import run, run_python
from settings import ROOT

import stillframe


def test_the_training_example_ends_on_the_same_bits_after_a_kill(tmp_path):
    def command(name):
        script = ROOT / "examples/train.py"
        return [sys.executable, script, tmp_path / name, "--steps", "24", "--every", "5"]

    with subprocess.Popen(command("killed"), stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 15"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = run(command("killed")).stdout.splitlines()
    assert re.fullmatch(r"process \d+ resumed from step (5|10|15|20)", resumed[0])
    assert resumed[-1] == run(command("alone")).stdout.splitlines()[-1]


def test_the_c_example_resumes_and_python_reads_what_it_wrote(location, tmp_path):
    example = ROOT / "build/plain/example"
    run([example, location, "250"])
    resumed, line = run([example, location, "600"]).stdout.split(": ")
    assert resumed == "from step 250"
    assert line == run([example, tmp_path / "alone", "600"]).stdout.split(": ")[1]
    slope, offset = np.asarray(stillframe.load(location)["line"]).tolist()
    assert line == f"y = {slope:.17g} x + {offset:.17g}\n"


def test_the_readmes_first_example_runs_and_resumes(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    first, second = (run_python(code + "print(ckpt.resumed)", cwd=tmp_path) for _ in range(2))
    assert first.stdout.startswith("step 500\n") and first.stdout.endswith("step 3000\nFalse\n")
    assert second.stdout == "True\n" and "resumed step 3000 of" in second.stderr


def test_importing_needs_no_framework_and_numpy_needs_no_pytorch(location):
    code = """
        import sys, stillframe
        assert not {"torch", "numpy"} & set(sys.modules)
        import numpy as np
        stillframe.save({"x": np.arange(3)}, sys.argv[1])
        state = {"x": np.zeros(3, int)}
        stillframe.Checkpointer(sys.argv[1], state).restore()
        print(state["x"], "torch" in sys.modules)
    """
    assert run_python(code, location).stdout == "[0 1 2] False\n"


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_one_wheel_serves_every_python_with_nothing_else_installed(tmp_path, version):
    found = [*map(str, ROOT.home().glob(f".pyenv/versions/{version}.*/bin/python"))]
    python = found[0] if found else shutil.which(f"python{version}")
    if not python:
        pytest.skip(f"Python {version} is not installed")
    (wheel,) = (ROOT / "dist").glob("*-py3-none-manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"liburing", "libjansson"} <= set(re.findall(r"lib[a-z]+", str(archive.namelist())))
    run([python, "-m", "venv", "--without-pip", tmp_path / "env"])
    bare = tmp_path / "env/bin/python"
    run([sys.executable, "-m", "pip", "--python", bare, "install", "--no-index", wheel])
    code = """import stillframe
with stillframe.Checkpointer("run", {"log": [1, (2,)]}) as ckpt: ckpt.save(7)
print(stillframe.load("run"))"""
    assert run([bare, "-c", code], cwd=tmp_path).stdout == "{'log': [1, (2,)]}\n"
    assert "step 7: ok" in run([bare.with_name("stillframe"), "verify", tmp_path / "run"]).stdout


def test_the_command_runs_wherever_the_wheel_is_installed(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--target", tmp_path]
    run([*install, *(ROOT / "dist").glob("*.whl")])
    result = run([tmp_path / "bin/stillframe", "--version"], env={"PYTHONPATH": str(tmp_path)})
    assert result.stdout.startswith("stillframe ")
