"""A program that crashes on the GPU raises an XID, which must not take the GPU out of service."""

from tests.gpu.harness.outcomes import seconds_left
from tests.gpu.harness.target import PROGRAMS, cuda_output

# A page fault is XID 31. Some GPUs report it as an exception of the engine, or a stopped channel.
APPLICATION_XIDS = {13, 31, 43}


def test_an_application_xid_is_counted_and_the_gpu_stays_healthy(
    host, agent, target, record_property
):
    def run(program):
        env = {"CUDA_VISIBLE_DEVICES": target.device_id}
        cuda_output(host.run(host.python, PROGRAMS / program, env=env, seconds=seconds_left(30)))

    def new_xids():
        counts = agent.gpu(target.gpu_uuid).health.xid_counts
        return {code: n for code, n in counts.items() if n > before.xid_counts.get(code, 0)}

    before = agent.gpu(target.gpu_uuid).health
    run("null_write.py")
    agent.wait_until("the agent has counted the XID", lambda: APPLICATION_XIDS & {*new_xids()})
    run("ptx_jit.py")

    page = agent.next_metrics(target.gpu_uuid)[0]
    xids = new_xids()
    record_property("xids", xids)
    for code in xids:
        assert page.values("gpulet_xid_errors_total", UUID=target.gpu_uuid, xid=str(code))
    last = set(page.values("DCGM_FI_DEV_XID_ERRORS", UUID=target.gpu_uuid))
    assert last and last <= xids.keys()
    gpu = agent.gpu(target.gpu_uuid)
    assert gpu.healthy and not gpu.health.mig_faults, gpu.reason
    assert target.device_id in agent.kubelet.healthy(target.resource)
