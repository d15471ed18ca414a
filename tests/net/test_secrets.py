"""Secret files: what counts as the same secret, and the one that a user gets without asking."""

import hashlib
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from zmq.utils import z85

from minispec import ConfigError
from minispec.net.security import default_keys, read_keys

LOOPBACK = "tcp://127.0.0.1:5600"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "minispec" / "secret"


def gives_the_keys_of(secret, saved, folder):
    (folder / "saved").write_bytes(saved)
    keys = read_keys(str(folder / "saved"))
    as_specified = hashlib.scrypt(secret, salt=b"minispec draft link", n=2**14, r=8, p=1)
    return z85.decode(keys.target_secret + keys.drafter_secret) == as_specified


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["öne\ntwo", " öne\ntwo\n\n", "öne\r\ntwo\r\n"])
def test_a_text_is_the_same_secret_however_it_was_saved(tmp_path, caplog, text, encoding):
    assert gives_the_keys_of("öne\ntwo".encode(), text.encode(encoding), tmp_path)
    assert not caplog.text


@pytest.mark.parametrize(
    "saved",
    [bytes(range(256)), b"\xef\xbb\xbf\x80\r\n\x81\n", "one\r\n".encode("utf-16")],
    ids=range(3),
)
def test_any_other_file_counts_byte_for_byte_and_the_log_says_so(tmp_path, caplog, saved):
    assert gives_the_keys_of(saved.strip(), saved, tmp_path)
    assert "binary or UTF-16" in caplog.text


def test_a_byte_order_mark_alone_is_no_secret(tmp_path):
    (tmp_path / "saved").write_text("\r\n", "utf-8-sig")
    with pytest.raises(ConfigError, match="is empty"):
        read_keys(str(tmp_path / "saved"))


def test_those_who_start_together_make_one_private_secret(file):
    together = threading.Barrier(8)

    def start(_):
        together.wait()
        return default_keys(LOOPBACK, False)

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(start, range(8))) == {read_keys(str(file))}
    assert os.listdir(file.parent) == ["secret"] and len(file.read_text().strip()) == 64
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize("folder", ["", "relative"])
def test_the_secret_is_in_the_home_folder_by_default(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", folder)
    assert default_keys(LOOPBACK, False).file == f"{tmp_path}/.config/minispec/secret"


def test_only_what_other_users_of_the_machine_can_reach_needs_it(file):
    assert not default_keys("ipc://link", False) and not default_keys("tcp://far.test:1", False)
    assert not default_keys(LOOPBACK, True) and not file.parent.exists()
    for address in ("tcp://localhost:1", "tcp://[::1]:1", "tcp://127.8.0.1:1", "ipc://@name"):
        assert default_keys(address, False).file == str(file)


@pytest.mark.parametrize(
    "cause", ["open to other users", "belongs to another user", "symbolic link", "Not a directory"]
)
def test_a_secret_that_is_not_private_or_cannot_be_made_is_an_error(file, monkeypatch, cause):
    default_keys(LOOPBACK, False)
    if cause == "open to other users":
        file.chmod(0o640)
    elif cause == "belongs to another user":
        monkeypatch.setattr(os, "geteuid", lambda: file.stat().st_uid + 1)
    elif cause == "symbolic link":
        file.symlink_to(file.rename(file.with_name("known")))
    else:
        monkeypatch.setenv("XDG_CONFIG_HOME", str(file))
    with pytest.raises(ConfigError, match=f"{cause}.*--cluster-secret-file") as raised:
        default_keys(LOOPBACK, False)
    assert str(file) in str(raised.value)
