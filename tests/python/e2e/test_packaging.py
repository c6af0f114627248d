"""What is installed, and how it is built, from outside the checkout."""

import os
import pty
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile

import pytest
from helpers import run, run_python
from settings import LONG, ROOT

import stillframe

BARE = {"PATH": "/usr/bin:/bin"}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it is installed."""
    top = tmp_path_factory.mktemp("installed")
    run(["cmake", "--install", ROOT / "build/plain", "--prefix", top / "first"])
    return (top / "first").rename(top / "moved")


def one(prefix, name):
    (path,) = prefix.rglob(name)
    return path


@pytest.fixture(scope="module")
def helped(prefix):
    """Each command's options, as --help gives them."""

    def words(pattern, *arguments):
        text = run([prefix / "bin/stillframe", *arguments, "--help"]).stdout
        return re.findall(pattern, text, re.MULTILINE)

    options = {name: words(r"^  (--[a-z-]+)", name) for name in words(r"^  ([a-z]+) ")}
    assert "--skip-unsupported" in options["export"]
    return options


# ---- cmake --install ----


def test_a_c_program_builds_through_pkg_config_and_runs(prefix, tmp_path):
    found = BARE | {"PKG_CONFIG_PATH": str(one(prefix, "pkgconfig"))}

    def ask(*options):
        return run(["pkg-config", *options, "stillframe"], env=found).stdout.split()

    assert ask("--modversion") == [stillframe.__version__]
    shutil.copy(ROOT / "examples/train.c", tmp_path)
    flags = [*ask("--cflags", "--libs"), "-Wl,-rpath," + ask("--variable=libdir")[0]]
    run(["cc", "train.c", *flags, "-o", "train"], cwd=tmp_path, env=BARE)
    assert "[libstillframe.so.0]" in run(["readelf", "-d", tmp_path / "train"], env=BARE).stdout
    run(["./train", "run", "100"], cwd=tmp_path, env=BARE)
    verify = [prefix / "bin/stillframe", "verify", tmp_path / "run"]
    assert "step 100: ok" in run(verify, env=BARE).stdout


def test_the_library_exports_its_headers_functions_with_a_version_and_nothing_else(prefix):
    header = (prefix / "include/stillframe.h").read_text()
    declared = re.findall(r"^SF_API .*?(sf_\w+)\(", header, re.MULTILINE)
    listing = run(["nm", "-D", "--defined-only", one(prefix, "libstillframe.so.0")]).stdout
    exported = {line.split()[-1] for line in listing.splitlines()} - {"sf_0"}
    assert exported == {f"{name}@@sf_0" for name in declared}


def test_the_command_finds_the_modules_that_lie_beside_the_library(prefix, tmp_path):
    module = one(prefix, "libstillframe.so.0").with_name("libstillframe-rdma.so")
    serve = ["serve", "--drive", tmp_path, "--listen", "127.0.0.1:0", "--rdma", "127.0.0.1"]
    with subprocess.Popen(
        [prefix / "bin/stillframe", *serve, "--pool", "64M"],
        env=BARE | {"LD_DEBUG": "files"},
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        loaded = next((line for line in server.stderr if re.search("init: .*-rdma", line)), "")
        server.kill()
    assert module.samefile(loaded.partition("init: ")[2].strip())


@needs("groff")
def test_the_man_page_has_every_command_and_option(prefix, helped):
    result = run(["groff", "-man", "-Tascii", "-P-cbou", "-ww", one(prefix, "stillframe.1")])
    assert result.stderr == ""
    parts = re.split(r"^ +stillframe ([a-z]+) \[OPTIONS\].*", result.stdout, flags=re.MULTILINE)
    assert parts[1::2] == list(helped)
    for options, text in zip(helped.values(), parts[2::2], strict=True):
        assert set(options) <= set(re.findall(r"^ {7}(--[a-z-]+)", text, re.MULTILINE))


def complete_in_bash(prefix, line):
    code = """source "$1"; shift; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        read -ra known < <(complete -p stillframe)
        "${known[-2]}" stillframe "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}" """
    script = prefix / "share/bash-completion/completions/stillframe"
    return run(["bash", "-c", code, "-", script, *line.split(" ")], env=BARE).stdout.split()


def complete_in_fish(prefix, line):
    code = "source $argv[1]; complete --do-complete $argv[2]"
    words = ["fish", "--no-config", "-c", code, one(prefix, "stillframe.fish"), line]
    found = run(words, env=BARE | {"HOME": str(prefix.parent)}).stdout
    return [row.split("\t")[0] for row in found.splitlines()]


@pytest.mark.parametrize(
    "complete", [complete_in_bash, pytest.param(complete_in_fish, marks=needs("fish"))]
)
def test_a_shell_completes_every_command_and_its_own_options(prefix, helped, complete):
    assert {word for word in complete(prefix, "stillframe ") if word[0] != "-"} == set(helped)
    assert complete(prefix, "stillframe --generate z") == ["zsh"]
    for name, options in helped.items():
        assert sorted(complete(prefix, f"stillframe {name} --")) == sorted(options)


@needs("zsh")
def test_zsh_completes_at_a_terminal(prefix, helped, tmp_path):
    (tmp_path / "unique-run").touch()
    (tmp_path / ".zshrc").write_text(
        f"fpath+=({one(prefix, '_stillframe').parent}); autoload compinit; compinit -uD\n"
        'stillframe() { echo "$*" >> typed }\n'
        "PS1='ready> '\n"
    )
    lines = {f"{name} --js\t": f"{name} --json" for name in helped}
    lines |= {"expo\t--sk\tuniq\t": "export --skip-unsupported unique-run", "ls --sk\t": "ls --sk"}
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    home = BARE | {"HOME": str(tmp_path), "TERM": "vt100"}
    with subprocess.Popen(
        ["setsid", "--wait", "--ctty", "zsh", "-di"], cwd=tmp_path, env=home, **terminal
    ) as shell:
        os.close(theirs)
        for line in [*(f"stillframe {line}" for line in lines), "exit"]:
            shown = b""
            # The line editor turns on bracketed paste once it has the terminal.
            while b"\x1b[?2004h" not in shown:
                shown += os.read(ours, 4096)
            os.write(ours, f"{line}\n".encode())
        shell.wait(60)
    os.close(ours)
    assert (tmp_path / "typed").read_text().splitlines() == list(lines.values())


# ---- Missing dependencies ----


def configure(tmp_path, *options, **variables):
    words = [shutil.which("cmake"), "-S", ROOT, "-B", tmp_path / "build", "-G", "Ninja", *options]
    make = f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}"
    return " ".join(run([*words, make], status=1, env=BARE | variables).stderr.split())


def test_missing_libraries_are_named_with_their_install_commands(tmp_path):
    for name in ("liburing", "libxxhash", "openssl"):
        (tmp_path / f"{name}.pc").write_text(f"Name: {name}\nDescription: here\nVersion: 3\n")
    message = configure(tmp_path, PKG_CONFIG_LIBDIR=str(tmp_path))
    assert (
        "apt-get install libjansson-dev libzstd-dev dnf install jansson-devel libzstd-" in message
    )


def test_missing_tools_are_named_with_their_install_commands(tmp_path):
    message = configure(tmp_path, "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF", PATH=str(tmp_path))
    assert "apt-get install gcc libc6-dev clang pkg-config liburing-dev" in message
    assert "dnf install gcc clang pkgconf-pkg-config liburing-devel" in message


# ---- pip ----


def make_sdist(folder):
    code = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    run_python(code, folder, cwd=ROOT)
    return one(folder, "*.tar.gz")


def test_the_sdist_has_the_sources_and_nothing_built(tmp_path):
    with tarfile.open(make_sdist(tmp_path)) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    folders = [ROOT / name for name in ("cmake", "include", "src", "python")]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    files = [path for path in files if not path.is_symlink()]  # as `make editable` leaves them
    assert {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"} <= names
    assert {"CMakeLists.txt", "pyproject.toml", "README.md"} <= names
    assert not {name.partition("/")[0] for name in names} & {"build", "dist", ".venv"}


def test_the_wheel_carries_every_library_but_the_systems_own(tmp_path):
    shutil.unpack_archive(one(ROOT / "dist", "*.whl"), tmp_path, "zip")
    for name in ("stillframe", "libstillframe.so", "libstillframe-s3.so"):
        (tmp_path / "stillframe" / name).chmod(0o755)
        needed = run(["ldd", tmp_path / "stillframe" / name], env=BARE).stdout
        outside = re.findall(rf"(\w+)\S* => (?!{re.escape(str(tmp_path))})", needed)
        own = {"libc", "libm", "libdl", "libpthread", "librt", "libresolv", "libz", "libexpat"}
        assert {"libc"} <= set(outside) <= own


def test_the_installed_wheel_saves_to_a_bucket_with_a_profile(bucket, tmp_path):
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"])
    python, site = tmp_path / "env/bin/python", one(tmp_path / "env", "site-packages")
    wheel = one(ROOT / "dist", "*.whl")
    run([sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel])
    assert "botocore" in one(site, "METADATA").read_text().partition("Provides-Extra: s3")[2]
    # NumPy and botocore are borrowed, from further down the path.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    own = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    keys = [
        f"{name} = {own.pop(name)}\n" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    ]
    (tmp_path / "credentials").write_text("".join(["[default]\n", *keys]))
    code = """import sys, numpy, stillframe
stillframe.save({"x": numpy.ones(2**21)}, sys.argv[1], 1)
assert stillframe.load(sys.argv[1])["x"].sum() == 2**21
print(*{line.split()[-1] for line in open("/proc/self/maps") if "curl" in line or "-s3" in line})"""
    loaded = run([python, "-c", code, bucket.url()], cwd=tmp_path, env=BARE | own).stdout.split()
    assert len(loaded) == 2 and all(path.startswith(str(site)) for path in loaded)
    verify = [python.with_name("stillframe"), "verify", bucket.url()]
    assert "step 1: ok" in run(verify, cwd=tmp_path, env=BARE | own).stdout


@pytest.mark.skipif(not LONG, reason="it downloads and compiles: set STILLFRAME_TEST_LONG=1")
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_readmes_example_runs_in_a_new_environment(tmp_path, source):
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"])
    python, site = tmp_path / "env/bin/python", one(tmp_path / "env", "site-packages")
    if source == "wheel":
        what = ["--no-index", one(ROOT / "dist", "*.whl")]
    else:
        what = [make_sdist(tmp_path) if source == "sdist" else f"git+file://{ROOT}"]
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run([sys.executable, "-m", "pip", "--python", python, "install", *what], env=outside)
    # PyTorch is borrowed, from further down the path.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    code += "print(stillframe.__file__)"
    lines = run([python, "-c", code], cwd=tmp_path, env=BARE).stdout.splitlines()
    assert lines[-1].startswith(str(site))
    export = [python.with_name("stillframe"), "export", "checkpoints/run1", "model.safetensors"]
    assert run(export, cwd=tmp_path, env=BARE).stdout.startswith("step 3000: exported 2 tensors")
