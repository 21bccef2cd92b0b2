"""Replacing a bundle preserves the user's files and the directory's permissions."""

import json
import os
import shutil
import stat
import struct
from pathlib import Path

import pytest
import torch

import truecast
from truecast.bundle import writing
from truecast.recipes import doing
from truecast.recipes.model import Job
from truecast.recipes.results import Findings

STORED_BUNDLE = Path(__file__).with_name("bundles") / "version-1"
BUILD_RESULTS = Findings(key="0" * 64).model_dump_json()
ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


@pytest.fixture
def output_directory(tmp_path):
    return shutil.copytree(STORED_BUNDLE, tmp_path / "out")


@pytest.fixture(params=["exchange", "two renames"])
def replace_bundle(request, monkeypatch):
    if request.param != "exchange":
        monkeypatch.setattr(writing, "_swapped", lambda *_: False)

    def replace(directory):
        with writing.scratch_for(directory) as temporary_directory:
            staged = shutil.copytree(STORED_BUNDLE, temporary_directory / "bundle")
            (staged / "new.bin").touch()
            writing.replace_folder(staged, directory)

    return replace


def get_permissions(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def encode_acl(user_id, permissions):
    """In Linux's format: the owner, one named user, the group, the mask and others."""
    entries = [(1, 7, -1), (2, permissions, user_id), (4, 0, -1), (16, 7, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.mark.parametrize(
    "content", ['{"top1": 0.93}', "{}", "", "[1]", '{"key": "mine"}', Findings().model_dump_json()]
)
def test_a_users_results_survive(content, output_directory, replace_bundle):
    (output_directory / "results.json").write_text(content)
    replace_bundle(output_directory)
    assert (output_directory / "new.bin").exists()
    assert (output_directory / "results.json").read_text() == content


def test_a_redirection_that_is_still_open_survives(output_directory, replace_bundle):
    with (output_directory / "results.json").open("w") as stream:
        replace_bundle(output_directory)
        stream.write("late")
    assert (output_directory / "results.json").read_text() == "late"


def test_the_results_of_build_go_with_their_bundle(output_directory, replace_bundle):
    (output_directory / "results.json").write_text(BUILD_RESULTS)
    replace_bundle(output_directory)
    assert not (output_directory / "results.json").exists()


@pytest.mark.parametrize("name", ["report.html", "recipe.json", "tokenizer.json", "results.json/a"])
def test_a_users_file_with_a_name_of_ours_is_not_replaced(name, output_directory, replace_bundle):
    (path := output_directory / name).parent.mkdir(exist_ok=True)
    path.write_text('{"mine": 1}')
    with pytest.raises(truecast.UsageError, match=f"holds {Path(name).parts[0]}"):
        replace_bundle(output_directory)
    assert path.read_text() == '{"mine": 1}'


def test_build_neither_deletes_nor_overwrites_a_users_results(output_directory, monkeypatch):
    monkeypatch.setattr(doing, "findings", lambda job, bundle, key, progress: Findings(key=key))

    def run_steps(**steps):
        _, is_new = doing._findings(Job.checked(out=output_directory, **steps), "", print)
        return is_new, sorted(path.name for path in output_directory.glob("results*"))

    (results := output_directory / "results.json").write_text("{}")
    assert run_steps(bench=True) == (True, ["results.json", "results.truecast.json"])
    assert run_steps(bench=True) == (False, ["results.json", "results.truecast.json"])
    assert run_steps() == (False, ["results.json"]) and results.read_text() == "{}"
    results.write_text(BUILD_RESULTS)
    assert run_steps(bench=True) == (True, ["results.json"])
    assert json.loads(results.read_text())["key"] != "0" * 64
    assert run_steps() == (False, [])


@pytest.mark.parametrize("mode", [0o700, 0o2770, 0o1777])
def test_mode_owner_and_group_survive(mode, output_directory, replace_bundle):
    is_root = os.geteuid() == 0
    os.chown(output_directory, *((1234, 5678) if is_root else (-1, [-1, *os.getgroups()][-1])))
    output_directory.chmod(mode)
    (output_directory / "model.onnx").chmod(0o400)
    expected = get_permissions(output_directory)
    replace_bundle(output_directory)
    writing.write_whole(output_directory / "results.json", "{}")
    assert get_permissions(output_directory) == expected
    assert get_permissions(output_directory / "model.onnx")[0] == 0o400
    (output_directory / "direct").touch()
    for name in ("new.bin", "results.json"):
        assert get_permissions(output_directory / name) == get_permissions(
            output_directory / "direct"
        )


def test_acls_survive_and_the_parents_are_not_added(output_directory, replace_bundle):
    try:
        os.setxattr(output_directory.parent, DEFAULT_ACL, encode_acl(111, 7))
        os.setxattr(output_directory, DEFAULT_ACL, encode_acl(222, 4))
        os.setxattr(output_directory, "user.team", b"vision")
    except OSError:
        pytest.skip("the file system has no ACLs")
    replace_bundle(output_directory)
    assert ACCESS_ACL not in os.listxattr(output_directory)
    assert os.getxattr(output_directory, DEFAULT_ACL) == encode_acl(222, 4)
    assert os.getxattr(output_directory, "user.team") == b"vision"
    (output_directory / "direct").touch()
    new, direct = (
        os.getxattr(output_directory / name, ACCESS_ACL) for name in ("new.bin", "direct")
    )
    assert new == direct


def test_export_through_a_symlink_in_a_directory_whose_name_is_not_utf8(tmp_path):
    (parent := tmp_path / "caf\udce9").mkdir()
    (target := shutil.copytree(STORED_BUNDLE, parent / "out")).chmod(0o700)
    (target / "results.json").write_text("mine")
    (link := tmp_path / "link").symlink_to(target)
    truecast.export(torch.nn.Linear(4, 2), (torch.ones(1, 4),), out=link, target="onnx,openvino")
    assert link.is_symlink() and get_permissions(target)[0] == 0o700
    assert (target / "results.json").read_text() == "mine"
    assert truecast.load(target)(torch.ones(1, 4).numpy()).shape == (1, 2)
