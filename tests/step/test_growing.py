import pytest

from nbtasks import chord, group, signature
from nbtasks.exceptions import CanvasError
from tests.support import ended
from tests.support.tasks import add, identity, mark, mul, xsum


def test_a_replacement_takes_the_steps_id_links_and_place(either, log):
    @either.task(bind=True)
    def own_id(self):
        return self.request.id

    @either.task(bind=True)
    def stand_aside(self):
        return self.replace(own_id.s())

    run = stand_aside.apply_async(link=mark.s(log.path))
    assert ended(run).get() == run.id
    assert log.lines() == [run.id]


def test_a_group_as_a_replacement_gives_one_list_in_that_place(either):
    @either.task(bind=True)
    def spread(self, count):
        raise self.replace(identity.each(range(count)))

    assert ~(group(spread.s(2), identity.s("x"), spread.s(0)) | identity.s()) == [[0, 1], "x", []]


def test_a_task_can_replace_itself_again_and_again(either):
    @either.task(bind=True)
    def count_down(self, n):
        return self.replace(count_down.s(n - 1)) if n else "done"

    assert count_down.delay(1100).get(120) == "done"


def test_add_to_chord_adds_a_member_at_the_end(either):
    @either.task(bind=True)
    def more(self):
        return self.add_to_chord(add.s(10, 10))

    run = chord([more.s(), identity.s(1)], identity.s()).delay()
    added, *rest = run.get(60)
    assert rest == [1, 20]
    assert either.AsyncResult(added.id).get(60) == 20
    assert len(run.parent) == 3
    with pytest.raises(CanvasError, match="no chord"):
        more.delay().get(60)


@pytest.mark.parametrize("serializer", ["pickle", "json"])
def test_signatures_travel_as_arguments_and_as_results(either, serializer):
    either.conf.task_serializer = serializer

    @either.task(bind=True)
    def carry_out(self, flow):
        return self.replace(signature(flow) | mul.s(2))

    flow = add.each([1, 2], y=1) | xsum.s()
    assert carry_out.delay(flow).get(60) == 10
    assert ~identity.delay(flow).get(60) == 5


def test_a_task_that_is_not_importable_can_be_named_by_another(either):
    @either.task(name="tests.doubled")
    def doubled(x):
        return 2 * x

    @either.task(bind=True)
    def by_name(self):
        return self.replace(signature("tests.doubled", (4,)))

    @either.task(bind=True)
    def from_dict(self, flow):
        return self.replace(signature(flow))

    assert by_name.delay().get(60) == 8
    assert from_dict.delay(doubled.s(5).to_dict()).get(60) == 10


def test_an_ignored_result_is_kept_only_until_its_successors_have_used_it(either):
    run = (add.s(1, 1).set(ignore_result=True) | group(add.s(1), add.s(2)) | xsum.s()).delay()
    assert run.get(60) == 7
    first = run.parent.parent
    assert (first.state, first.get(), first._reference.record.value) == ("SUCCESS", None, b"")
    run = chord([add.s(1, 1).set(ignore_result=True)] * 2, xsum.s()).delay()
    assert run.get(60) == 4
    assert [member._reference.record.value for member in run.parent] == [b"", b""]
