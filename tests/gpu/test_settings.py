"""The last case: the run has left each GPU's settings as they were."""

from tests.gpu.harness.nvidia_smi import parse_query

SETTINGS = (
    *("Persistence Mode", "MIG Mode/", "Accounting Mode", "Compute Mode", "ECC Mode/"),
    *("GPU Power Readings/Requested Power Limit", "Power Readings/Power Limit"),
    *("Applications Clocks/", "Clock Policy/"),
)


def settings_of(gpus):
    return [[line for line in gpu.lines if line[0].startswith(SETTINGS)] for gpu in gpus]


def test_no_setting_of_a_gpu_has_changed(host):
    before = settings_of(host.gpus)
    assert all(before)
    assert settings_of(parse_query(host.nvidia_smi("-q"))[1]) == before
