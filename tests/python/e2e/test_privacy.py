"""What a server stores, and what keygen writes, under the usual umask."""

import os
import stat
import struct

import pytest
from helpers import run, stillframe_command
from serving import ALICE, BOB
from settings import COMMAND

import stillframe


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


def open_to_others(*tops):
    return [path for top in tops for path in (top, *top.rglob("*")) if mode(path) & 0o077]


@pytest.mark.parametrize("names", [["drive"], ["drive", "second"]])
def test_a_store_is_private_when_made_and_when_found_open(serve, tmp_path, names):
    drives = [tmp_path / name for name in names]
    more = ["--drive", drives[1], "--copies", "2"] if drives[1:] else []
    server = serve(*more, keys=[ALICE, BOB], key=BOB)
    stillframe.save({"x": 1}, server.url("a/b"))
    assert not open_to_others(*drives)

    server.stop()
    run(["chmod", "-R", "a+rwX", *drives])
    (tmp_path / "keys").write_text(ALICE)
    server.start()
    assert not open_to_others(*drives)
    assert "now this user's alone" in server.log()


def test_a_drive_that_holds_other_things_keeps_them_as_they_are(serve, tmp_path):
    drive, elsewhere = tmp_path / "drive", tmp_path / "elsewhere"
    stillframe.save({"x": 1}, drive / "default/old")
    for folder in (drive / "datasets/images", elsewhere):
        folder.mkdir(parents=True)
        (folder / "file").touch()
    (drive / "default/link").symlink_to(elsewhere)
    (drive / "default/old/link.sf").symlink_to(elsewhere / "file")
    theirs = [drive, *open_to_others(drive / "datasets", elsewhere)]
    server = serve()
    stillframe.save({"x": 2}, server.url("new"))
    assert all(mode(path) & 0o044 == 0o044 for path in theirs) and len(theirs) == 6
    assert all(path.is_symlink() for path in open_to_others(drive / "default"))
    assert stillframe.load(server.url("old")) == {"x": 1}


def test_a_default_acl_opens_no_tenants_folder(serve, tmp_path):
    drive = tmp_path / "drive"
    (drive / "datasets").mkdir(parents=True)
    everyone = b"".join(struct.pack("<HHi", tag, 7, -1) for tag in (0x01, 0x04, 0x20))
    try:
        os.setxattr(drive, "system.posix_acl_default", struct.pack("<I", 2) + everyone)
    except OSError:
        pytest.skip("the file system has no ACLs")
    stillframe.save({"x": 1}, serve().url())
    assert mode(drive / "default") == 0o700


def test_a_raw_drives_image_is_private_once_formatted_and_once_served(serve, tmp_path):
    image = tmp_path / "image"
    run(["truncate", "--size", "64M", image])
    stillframe_command("format", "--dry-run", image)
    assert mode(image) == 0o644
    stillframe_command("format", image)
    assert mode(image) == 0o600
    image.chmod(0o666)
    serve(drive=image)
    assert mode(image) == 0o600


def keygen(redirection, path, status=0, prefix=()):
    script = f'"$0" keygen team {redirection} "$1"'
    return run([*prefix, "sh", "-c", script, COMMAND, path], status)


@pytest.mark.parametrize("redirection", [">", ">>", "--json >"])
def test_keygen_leaves_its_file_to_the_owner(tmp_path, redirection):
    assert keygen(redirection, tmp_path / "keys").stderr == ""
    assert mode(tmp_path / "keys") == 0o600 and "team" in (tmp_path / "keys").read_text()


def test_keys_that_were_open_are_closed_and_reported(serve, tmp_path):
    path = tmp_path / "keys"
    path.write_text(ALICE + "\n")
    assert "earlier key" in keygen(">>", path).stderr and mode(path) == 0o600
    path.chmod(0o644)
    assert "could read the keys" in serve("--keys", path).log() and mode(path) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="making another user's file needs root")
def test_keygen_writes_no_key_to_a_file_that_it_cannot_close_to_others(tmp_path):
    path = tmp_path / "keys"
    path.touch()
    os.chown(path, 54321, 54321)
    result = keygen(">", path, status=1, prefix=["setpriv", "--bounding-set", "-fowner"])
    assert "none was made" in result.stderr and path.read_text() == ""
