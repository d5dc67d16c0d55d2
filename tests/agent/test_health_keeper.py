"""The keeper alone, for orders of events that a real agent passes through in milliseconds."""

import asyncio
from unittest.mock import Mock

import pytest

from gpulet.agent import health_keeper
from gpulet.agent.health_keeper import HealthKeeper
from gpulet.agent.provisioner import Provision, Situation
from gpulet.agent.snapshot import Snapshot
from gpulet.config.sections import Resources
from gpulet.config.settings import Settings
from gpulet.errors import GpuletError
from gpulet.model.hardware import Inventory, XidEvent
from gpulet.model.health import Action, Observation, Signals
from gpulet.policy.health.report import CLEAR_ANNOTATION
from tests.policy.nodes import gpu, inventory

BOTH, ONE = inventory(gpu(0), gpu(1)), inventory(gpu(0))
UUID = gpu(1).uuid


def seen(node=BOTH, boot_id="first", **signals):
    return Observation(node, {each.uuid: Signals(**signals) for each in node.gpus}, boot_id=boot_id)


def started(folder, *observations, **options):
    """Also whether the GPU was in service, each time that the kubelet was told."""
    now, served = Snapshot(Situation(None, BOTH, Settings(**options)), Provision()), []

    def on_change():
        served.append(UUID in keeper.health and keeper.health[UUID].fault is None)

    keeper = HealthKeeper(folder, lambda: now, on_change=on_change, record=Mock())
    for observation in observations:
        keeper.observe(observation)
    return keeper, served


async def restarted(keeper, folder, *observations, **options):
    await keeper.command(Action.ENABLE, "0")  # It returns once the ledger is stored.
    return started(folder, *observations, **options)[0]


def condition(keeper):
    return keeper.wishes.conditions[0]


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(health_keeper, "FRESH_PROBE_SECONDS", 60)
    monkeypatch.setattr("gpulet.agent.health_saver.PATIENCE_SECONDS", 60)


async def test_clear_after_an_xid_answers_with_what_a_later_probe_finds(tmp_path):
    keeper, served = started(tmp_path, seen(recovery_action=0))
    keeper.on_xid(XidEvent(UUID, 48))
    served.clear()
    clearing = asyncio.create_task(keeper.command(Action.CLEAR, "1"))
    for action in (0, 1):  # The first probe was under way when the XID came.
        await asyncio.sleep(0)
        keeper.observe(seen(recovery_action=action))
    with pytest.raises(GpuletError, match="the driver asks for a GPU reset"):
        await clearing
    assert not any(served)


async def test_the_clear_annotation_waits_for_that_probe_too_even_through_a_restart(tmp_path):
    keeper, _ = started(tmp_path, seen())
    keeper.on_xid(XidEvent(UUID, 54))
    keeper.on_node(Mock(annotations={CLEAR_ANNOTATION: "1"}))
    assert "returns after its next clean probe" in condition(keeper).message
    assert condition(await restarted(keeper, tmp_path, seen())).is_true


async def test_a_gpu_that_vanished_while_the_agent_was_down_is_named_until_it_is_back(tmp_path):
    keeper, _ = started(tmp_path, seen())
    keeper = await restarted(keeper, tmp_path, seen(ONE), probation_seconds=0)
    assert not condition(keeper).is_true
    assert condition(keeper).message.startswith(f"{UUID}: it has gone missing")
    keeper.observe(seen())
    assert condition(keeper).is_true


async def test_a_missing_gpu_is_forgiven_by_a_reboot_or_a_clear(tmp_path):
    keeper, _ = started(tmp_path, seen())
    keeper = await restarted(keeper, tmp_path, seen(ONE))
    assert condition(await restarted(keeper, tmp_path, seen(ONE, "second"))).is_true

    keeper, _ = started(tmp_path, seen(ONE))
    assert "no longer counts" in await keeper.command(Action.CLEAR, UUID)
    assert condition(await restarted(keeper, tmp_path, seen(ONE))).is_true


@pytest.mark.parametrize("name", [UUID.upper(), 1, gpu(1).pci_address, "*T4", 0])
async def test_a_missing_gpu_stays_excluded_by_any_name_that_it_had(tmp_path, name):
    keeper, _ = started(tmp_path, seen())
    keeper = await restarted(keeper, tmp_path, seen(ONE), resources=Resources(exclude=(name,)))
    assert condition(keeper).is_true == (not keeper.missing) == (name != 0)


async def test_without_a_driver_the_gpus_of_this_boot_are_named_but_not_blamed(tmp_path):
    keeper, _ = started(tmp_path, seen())
    keeper = await restarted(keeper, tmp_path, seen(Inventory(driver_problem="it finds no GPU")))
    assert UUID in condition(keeper).message
    keeper.observe(seen())
    assert condition(keeper).is_true
