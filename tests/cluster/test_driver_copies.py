"""Mount sources for a driver on a real overlayfs, which only the lab can mount."""

import os
from contextlib import ExitStack

import pytest

from gpulet.model.edits import LinkFolder
from gpulet.store.driver_links import DriverLinks

from .harness import fresh_state_dir, run


@pytest.fixture
def mount():
    with ExitStack() as mounts:

        def mount(kind, options):
            folder = fresh_state_dir()
            run("mount", "-t", kind, "-o", options, "test", folder)
            mounts.callback(run, "umount", folder)
            return folder

        yield mount


@pytest.fixture
def overlay(mount):
    layers = (f"{name}dir={fresh_state_dir()}" for name in ("lower", "upper", "work"))
    return mount("overlay", ",".join(layers))


@pytest.fixture
def library(overlay):
    library = overlay / "libcuda.so.1.0"
    library.write_bytes(b"first" * 20_000)
    library.chmod(0o755)
    return library


def update(links, target):
    """Returns what a runtime would mount."""
    links.update(LinkFolder({"lib/libcuda.so.1": str(target)}, {}, {}), seen=lambda path: path)
    return (links.folder / "lib/libcuda.so.1").resolve()


def test_a_file_on_overlayfs_is_copied_once(library):
    state_dir = fresh_state_dir()
    source = update(DriverLinks(state_dir), library)
    inode = source.stat().st_ino

    assert source.is_relative_to(state_dir)
    assert source.read_bytes() == library.read_bytes() and os.access(source, os.X_OK)
    assert update(DriverLinks(state_dir), library).stat().st_ino == inode


def test_a_file_elsewhere_is_not_copied_and_an_earlier_copy_goes(library):
    links, on_host = DriverLinks(fresh_state_dir()), fresh_state_dir() / "libcuda.so.2.0"
    on_host.touch()
    copy = update(links, library)

    assert update(links, on_host) == on_host
    assert not copy.exists()


def test_a_file_that_was_still_being_written_is_copied_again(library):
    links = DriverLinks(fresh_state_dir())
    update(links, library)
    assert links.revision() == links.revision()

    with library.open("ab") as file:
        file.write(b"the rest")

    assert links.revision() != links.revision()
    assert update(links, library).read_bytes() == library.read_bytes()
    assert links.revision() == links.revision()


def test_a_copy_is_retired_with_its_original(library):
    links = DriverLinks(fresh_state_dir())
    copy = update(links, library)
    link = links.folder / "lib/libcuda.so.1"
    links.retire_missing(os.path.exists)
    assert link.resolve() == copy

    library.unlink()
    links.retire_missing(os.path.exists)

    assert link.read_bytes() == b""


@pytest.mark.parametrize(("options", "why"), [("size=108k", "less than 20%"), ("noexec", "noexec")])
def test_where_no_copy_can_be_used_other_pods_get_the_original(
    mount, library, caplog, options, why
):
    links = DriverLinks(mount("tmpfs", options))

    assert update(links, library) == library
    assert list((links.folder / "copies").iterdir()) == []
    assert why in caplog.text and "hostUsers: false" in caplog.text


def test_a_state_folder_on_overlayfs_gets_no_copy(overlay, library):
    assert update(DriverLinks(overlay / "state"), library) == library


def test_a_half_written_copy_is_removed_only_once_it_is_abandoned(library, monkeypatch):
    links = DriverLinks(fresh_state_dir())
    half_written = update(links, library).with_name(".0a1b2c3d")
    half_written.touch()
    update(links, library)
    assert half_written.exists()

    monkeypatch.setattr("gpulet.store.driver_copies.ABANDONED_AFTER_SECONDS", -1)
    update(links, library)

    assert not half_written.exists()
