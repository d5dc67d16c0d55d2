from gpulet.doctor.catalogue import CAUSES_FROM_AFAR, CHECKS, SILENT_CAUSES
from gpulet.doctor.node.catalogue import CHECKS as NODE_CHECKS
from tests.doctor.manual import PAGE, page


def test_the_manual_lists_every_finding():
    assert PAGE.read_text() == page(), "run `python -m tests.doctor.manual`"


def test_each_id_has_one_meaning_and_each_reference_to_one_holds():
    assert CHECKS.keys().isdisjoint(NODE_CHECKS)
    named = {id for cause in CHECKS.values() for id in cause.symptom_of}
    named.update(CAUSES_FROM_AFAR, *map(str.split, CAUSES_FROM_AFAR.values()))
    assert named.union(*SILENT_CAUSES.values()) <= CHECKS.keys() | NODE_CHECKS.keys()
