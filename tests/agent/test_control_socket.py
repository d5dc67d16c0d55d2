from tests.support import eventually, serving


async def test_gpus_are_served_while_the_control_socket_cannot_be_made(rig):
    (in_the_way := rig.state_dir / "agent.sock/folder").mkdir(parents=True)
    await serving(rig, "t4x4", 4)
    await eventually(lambda: "cannot listen at" in rig.log())
    in_the_way.rmdir()
    assert (await eventually(rig.status)).ready
    assert rig.log().count("cannot listen at") == 1
