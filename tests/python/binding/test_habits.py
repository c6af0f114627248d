"""Logs, suggestions, and what people type."""

import ast
import inspect
import logging
import os
import re

import numpy as np
import pytest
from helpers import run_python, stillframe_command, stored_file
from serving import ALICE, BOB, eventually
from settings import ROOT

import stillframe
from stillframe import Checkpointer
from stillframe._binding import log_relay


def state():
    return {"model": {"head": np.ones(4), "body": np.ones(4)}, "optim": np.ones(4)}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (10, 20, 30):
        stillframe.save(state(), "runs/llama", step, tag="best" if step == 20 else None)
    return "runs/llama"


def lines(caplog, level):
    return [record.getMessage() for record in caplog.records if record.levelno == level]


# ---- Logs ----


def test_a_restore_says_where_it_starts(run, caplog):
    caplog.set_level(logging.INFO, "stillframe")
    for location in (run, "runs/lama"):
        with Checkpointer(location, state()) as ckpt:
            ckpt.restore()
    resumed, started = lines(caplog, logging.INFO)
    assert resumed.endswith(f"resumed step 30 of {os.path.realpath(run)}")
    assert "runs/lama, from step 0" in started
    assert started.endswith(f"(did you mean {os.path.realpath(run)}?)")


def test_no_number_of_warnings_reaches_stderr(location, caplog, capfd):
    stillframe.save([0], location, 0)
    commit = stored_file(location, 0, "commit")
    for number in range(2, 600):
        name = re.sub(r"\.[0-9]+-", lambda found: f".{number:0{len(found[0]) - 2}}-", commit.name)  # noqa: B023
        (location / name).write_bytes(b"?" * 4096)
    assert stillframe.load(location) == [0]
    warnings = lines(caplog, logging.WARNING)
    counted = [re.search(r"(\d+) more messages", line) for line in warnings]
    assert sum(int(found[1]) if found else 1 for found in counted) == 598
    assert capfd.readouterr().err == ""


def test_what_happens_in_the_background_is_logged_with_no_further_call(serve, caplog, monkeypatch):
    monkeypatch.setattr(log_relay, "LOOK_SECONDS", 0.02)
    server = serve(keys=[f"{ALICE} quota=1M"], key=ALICE)
    with Checkpointer(server.url(), growing := {"x": np.ones(9)}) as ckpt:
        ckpt.save(0).wait()
        growing["x"] = np.ones(2**19)
        server.stop()
        ckpt.save(1)
        eventually(lambda: "lost touch" in "".join(lines(caplog, logging.WARNING)))
        server.start()
        eventually(lambda: "has failed" in "".join(lines(caplog, logging.ERROR)))
        with pytest.raises(stillframe.Error, match="quota"):
            ckpt.wait()


def test_a_failure_at_exit_is_logged(location):
    code = """
    import logging, resource, sys, stillframe
    logging.basicConfig(stream=sys.stdout, level=logging.INFO)
    ckpt = stillframe.Checkpointer(sys.argv[1], {"x": [1]})
    ckpt.save(0).wait()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
    ckpt.save(1)
    """
    result = run_python(code, location, status=1)
    assert "ERROR:stillframe:stillframe: cannot save step 1" in result.stdout and not result.stderr


# ---- Suggestions ----


def restore(location, **options):
    with Checkpointer(location, state()) as ckpt:
        ckpt.restore(**options)


@pytest.mark.parametrize(
    ("mistake", "meant"),
    [
        (lambda run: stillframe.load("runs/lamma"), "runs/llama"),
        (lambda run: stillframe.load("Rusn/llama/"), "runs/llama/"),
        (lambda run: stillframe.load("runs"), ".*/runs/llama"),
        (lambda run: stillframe.load(stored_file(run, 10, "commit")), "runs/llama"),
        (lambda run: stillframe.load(f"{run}/step-10"), "runs/llama"),
        (lambda run: stillframe.load("sf:/store/run"), "sf://store/run"),
        (lambda run: stillframe.load(run, 25), "20 or 30"),
        (lambda run: restore(run, step=300), "30"),
        (lambda run: restore(run, tag="bset"), "best"),
        (lambda run: stillframe.load(run, keys=["modle/head"]), "'model'"),
        (lambda run: stillframe.load(run, keys=["model/haed"]), "'model/head'"),
        (lambda run: restore(run, skip=["optimizer"]), "'optim'"),
        (lambda run: restore(run, skip=["model/haed"]), "'model/head'"),
    ],
    ids=range(13),
)
def test_a_near_miss_gets_a_suggestion(run, mistake, meant):
    with pytest.raises(stillframe.Error, match=rf"\(did you mean {meant}\?\)"):
        mistake(run)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda run: stillframe.load("runs/mistral"),
        lambda run: stillframe.load(run, tag="final"),
        lambda run: stillframe.load(run, keys=["z" * 10**5]),
    ],
    ids=range(3),
)
def test_a_wide_miss_gets_none(run, mistake):
    with pytest.raises(stillframe.NotFoundError) as refusal:
        mistake(run)
    assert "did you mean" not in str(refusal.value)


def test_a_mistyped_keyword_gets_one_and_signatures_stay(run):
    with pytest.raises(TypeError, match=r"^Checkpointer\(\) .* 'kep' \(did you mean 'keep'\?\)"):
        Checkpointer(run, {}, kep=3)
    with pytest.raises(TypeError, match="did you mean 'keys'"):
        stillframe.load(run, key="model")
    with Checkpointer(run, {}) as ckpt, pytest.raises(TypeError, match="did you mean 'extra'"):
        ckpt.step(1, extras={})
    assert inspect.signature(Checkpointer).parameters["keep"].default == "auto"
    assert stillframe.load.__name__ == "load" and "newest intact" in stillframe.load.__doc__


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("verfy runs/llama", 2, "(did you mean verify?)"),
        ("list runs/llama", 2, "(did you mean ls?)"),
        ("prune runs/llama --kep=3", 2, "no option --kep (did you mean --keep?)"),
        ("prune runs/llama --dry_run", 2, "(did you mean --dry-run?)"),
        ("show runs/llama -step 10", 2, "no option -step (did you mean --step?)"),
        ("show -x runs/llama", 2, "no option -x. See"),
        ("show runs/llama --json=1", 2, "--json takes no value"),
        ("ls runs/lama", 1, "(did you mean runs/llama?)"),
        ("verify runs/llama --step 11", 1, "(did you mean 10 or 20?)"),
        ("show runs/llama --tag bets", 1, '(did you mean best?). It has "best" on step 20'),
        ("export runs/llama --key modl out", 1, "(did you mean model?)"),
    ],
    ids=range(11),
)
def test_the_command_suggests_too(run, words, status, said):
    assert said in stillframe_command(*words.split(), status=status).stderr


def test_a_server_suggests_only_the_tenants_own_runs(serve, monkeypatch):
    server = serve(keys=[ALICE, BOB], key=ALICE)
    stillframe.save([1], server.url("lab/llama"))
    with pytest.raises(stillframe.NotFoundError, match=r"\(did you mean lab/llama\?\)"):
        stillframe.load(server.url("lab/lamma"))
    monkeypatch.setenv("STILLFRAME_KEY", BOB)
    with pytest.raises(stillframe.NotFoundError) as refusal:
        stillframe.load(server.url("lab/lamma"))
    assert "llama" not in str(refusal.value)


def warnings_under(run, **variables):
    return stillframe_command("ls", run, env=variables).stderr


def test_a_mistyped_variable_is_pointed_out_and_its_value_is_not_shown(run):
    said = warnings_under(run, STILLFRAME_KEYFILE="a", STILFRAME_KEY=ALICE, stillframe_timeout="9")
    assert re.findall(r"did you mean STILLFRAME_(\w+)", said) == ["KEY_FILE", "KEY", "TIMEOUT"]
    assert "a1a1" not in said


def test_no_variable_of_ours_or_of_kubernetes_is(run):
    texts = (path.read_text() for path in ROOT.glob("src/**/*.[ch]"))
    ours = {name for text in texts for name in re.findall(r'"(STILLFRAME_[A-Z_]+)"', text)}
    others = ["STILLFRAME_PORT", "STILLFRAME_SERVICE_HOST", "STILLFRAME_SEED"]
    assert warnings_under(run, **dict.fromkeys([*ours, *others], "")) == ""
    said = warnings_under(run, **{f"{name}X": "" for name in ours})
    assert set(re.findall(r"did you mean (\w+)", said)) == ours


# ---- Key files, sizes and times ----


def test_key_files_may_be_joined_and_a_quota_may_have_a_space(serve, tmp_path, monkeypatch):
    path = tmp_path / "joined"
    path.write_bytes(f"\ufeff{BOB} quota=1.5 MB\r\n\r\n# ours\r\ufeff{ALICE}\tread-only".encode())
    server = serve("--keys", path, key=BOB)
    with pytest.raises(stillframe.Error, match=r"quota.*1\.5 MB|1\.5 MB.*quota"):
        stillframe.save(np.ones(2**18), server.url())
    monkeypatch.setenv("STILLFRAME_KEY", ALICE)
    with pytest.raises(stillframe.Error, match="may only read"):
        stillframe.save([1], server.url())


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        *[
            (ALICE.encode(code), "line 1: it has a zero byte, as text in UTF-16 has")
            for code in ("utf-16", "utf-16-le", "utf-16-be")
        ],
        (f"{ALICE} readonly".encode(), "(did you mean read-only?)"),
        (f"\r\n{ALICE} qouta=1G".encode(), "line 2: a word after the key is not known (did you"),
    ],
    ids=range(5),
)
def test_a_key_file_that_cannot_be_used_is_explained(tmp_path, saved, said):
    (tmp_path / "keys").write_bytes(saved)
    options = ["--drive", tmp_path, "--keys", tmp_path / "keys"]
    assert said in stillframe_command("serve", *options, status=1).stderr


def test_sizes_and_times_are_read_as_typed(serve, monkeypatch):
    typed = ["--timeout", "1.5 min", "--scrub-every", "1w", "--scrub-rate", "0.5 GB/s"]
    server = serve("--pool", "0.03125 GiB", *typed)
    assert server.metric("slots") == 4
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "1m30s")
    stillframe.save([1], server.url())
    stillframe_command("run", "--grace", "2s", "--hang-after", "1h 30m", "true")
    stillframe_command("run", "--grace", "86400", "true")
    for time in ("86401", "25h", "soon"):
        assert "0 to 86400 s" in stillframe_command("run", "--grace", time, "true", status=2).stderr
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "3s")
    with pytest.raises(stillframe.UsageError, match="from 4 to 86400 seconds"):
        stillframe.load(server.url())


# ---- docs/guides/troubleshooting.md ----


def texts_in_source():
    """Each string, with the pieces that the compiler joins joined."""
    for path in ROOT.glob("src/**/*.c"):
        joined = re.sub(r'"\s*(PRI\w+\s*)?"', "", path.read_text())
        yield from (text.replace('\\"', '"') for text in re.findall(r'"(?:[^"\\\n]|\\.)*"', joined))
    for path in ROOT.glob("python/stillframe/**/*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        yield from (str(node.value) for node in nodes if isinstance(node, ast.Constant))


def test_every_message_in_the_troubleshooting_page_is_in_the_source():
    page = (ROOT / "docs/guides/troubleshooting.md").read_text()
    rows = re.findall(r"^\| (?!Message \|)(.*?) \|", page, re.MULTILINE)
    assert len(rows) >= 25
    source = "\n".join(texts_in_source())
    for row in rows:
        messages = re.findall(r"``? ?(.+?) ?``?(?:, |$)", row)
        assert messages, row
        for piece in (piece.strip() for message in messages for piece in message.split("…")):
            assert piece in source, row


@pytest.mark.parametrize(("script", "status"), [("train.py", 127), ("./train.py", 126)])
def test_run_suggests_python_for_a_script(tmp_path, monkeypatch, script, status):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print(1)")
    assert "Put `python`" in stillframe_command("run", script, status=status).stderr


def test_help_with_a_command_gives_its_options():
    assert stillframe_command("help", "ls").stdout == stillframe_command("ls", "--help").stdout
    assert "did you mean ls?" in stillframe_command("help", "lss", status=2).stderr
