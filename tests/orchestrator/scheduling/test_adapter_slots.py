from tests.orchestrator.scheduling.rig import Rig, adapter, alone


def filled(rig):
    return [(slot, own.rank) for fills in rig.fills for slot, own in fills.items()]


def test_the_least_recently_used_adapter_gives_up_its_slot():
    rig = Rig(slots=2)
    for number in (1, 2, 1, 3, 1, 2):
        rig.add([1], 2, adapter=adapter(number))
        rig.advance()
    assert filled(rig) == [(0, 1), (1, 2), (1, 3), (1, 2)]


def test_a_request_that_waits_for_a_slot_neither_blocks_others_nor_starves():
    rig = Rig(slots=2)
    for number in (1, 1, 2):
        rig.add([1], 10, adapter=adapter(number))
    rig.advance(1)
    waiting, *later = (rig.add([2], 30, adapter=n and adapter(n)) for n in (3, 2, 1, None))
    rig.advance(3)
    assert [bool(rig.outputs[each]) for each in (waiting, *later)] == [False, False, True, True]
    rig.advance(9)
    assert rig.outputs[waiting]
    rig.advance()
    assert rig.scheduler.preemptions == 0
    assert all(rig.outputs[each] == alone(each) for each in (waiting, *later))


def test_an_urgent_request_takes_a_slot_from_a_lower_priority():
    rig = Rig(slots=1)
    slow = rig.add([1], 30, adapter=adapter(1))
    rig.advance(2)
    urgent = rig.add([2], 2, adapter=adapter(2), priority=-1)
    rig.advance()
    assert rig.ended == [urgent, slow]
    assert rig.outputs[slow] == alone(slow)
