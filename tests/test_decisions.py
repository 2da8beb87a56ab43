"""Properties of the membership decisions, over any state that etcd could show."""

from hypothesis import given
from hypothesis import strategies as st

from rdzv.base.identity import Identity
from rdzv.membership.decisions import (
    Form,
    Join,
    TurnedAway,
    Wait,
    decide,
    has_newcomer,
    is_replaced,
    seat,
    sheds_a_node,
)
from rdzv.membership.records import Generation, Member, Speed, View

IDS = [f"w{n}" for n in range(7)]


def member(id_, node=None, **fields):
    return Member(id=id_, node=node or id_, name=id_, address="10.0.0.1", **{"max_nodes": 8, **fields})


def view_of(*members, sitting=None, state="broken"):
    generation = sitting and Generation(id="g", parent=None, members=sitting, state=state)
    return View({each.id: each for each in members}, generation)


@st.composite
def views(draw):
    least = draw(st.integers(1, 3))
    limits = {"min_nodes": least, "max_nodes": draw(st.integers(least, 5))}
    members, speed = [], draw(st.sampled_from([None, Speed()]))
    for id_ in draw(st.lists(st.sampled_from(IDS), min_size=1, unique=True)):
        others = st.sampled_from([other for other in IDS if other != id_])
        blames = draw(st.dictionaries(others, st.sampled_from(["gone", "hung", "unreachable"]), max_size=2))
        identity = Identity(fixed={"lr": draw(st.sampled_from("11112"))})
        wish = {"standby": draw(st.sampled_from(["", "slow"])), "decided_in": draw(st.sampled_from([None, "", "g"]))}
        fields = {"blames": blames, "identity": identity, "speed": speed, **wish, **limits}
        members.append(member(id_, draw(st.sampled_from("abcde")), **fields))
    sitting = draw(st.none() | st.lists(st.sampled_from(IDS), min_size=1, unique=True).map(tuple))
    return view_of(*members, sitting=sitting, state=draw(st.sampled_from(["open", "broken", "finished"])))


def forms(view):
    decisions = [decide(view, id_, last_call_over=True) for id_ in view.members]
    return [decision for decision in decisions if isinstance(decision, Form)]


@given(views())
def test_all_who_would_form_a_generation_would_form_the_same_sound_one(view):
    assert len(set(forms(view))) <= 1
    for form in forms(view):
        members = [view.members[id_] for id_ in form.members]
        assert members[0].min_nodes <= len({each.node for each in members}) <= members[0].max_nodes
        assert all(each.identity == members[0].identity for each in members)
        assert not any(blamed in form.members for each in members for blamed in each.blames)


@given(views())
def test_someone_is_always_seated_and_everyone_else_hears_why(view):
    seating = seat(view)
    assert seating.seated
    assert sorted([*(each.id for each in seating.seated), *seating.left_out]) == sorted(view.members)


@given(views())
def test_a_broken_generation_is_replaced_whenever_there_are_enough_nodes(view):
    if view.generation is None or view.generation.state == "broken":
        assert bool(forms(view)) == (seat(view).nodes >= seat(view).senior.min_nodes)


@given(views())
def test_nobody_replaces_an_open_generation_that_has_a_live_member(view):
    last = view.generation
    if last and last.state == "open" and view.members.keys() & last.members:
        assert not forms(view)
        for id_ in view.members:
            assert isinstance(decide(view, id_, last_call_over=True), Join) == (id_ in last.members)


@given(views())
def test_a_new_generation_is_stable(view):
    for form in forms(view):
        formed = Generation(id="next", parent="g", members=form.members)
        assert not has_newcomer(View(view.members, formed), formed)
        assert not sheds_a_node(View(view.members, formed), formed)


@given(views(), st.sampled_from(["open", "broken"]), st.sampled_from(["g", "another"]), st.booleans())
def test_a_generation_works_on_only_beside_its_own_open_growth_that_has_room_for_it(view, state, parent, is_growth):
    if present := view.generation:
        ranked = seat(view).ranked
        successor = Generation(id="next", parent=parent, members=ranked, state=state, newcomers=("w9",) * is_growth)
        may_work_on = is_growth and (state, parent) == ("open", "g") and set(present.members) <= set(ranked)
        assert is_replaced(View(view.members, successor), present) != may_work_on


def test_nodes_are_counted_not_workers():
    workers = [member("a0", "a", min_nodes=2, max_nodes=2), member("a1", "a")]
    assert decide(view_of(*workers), "a0", last_call_over=True).reason.startswith("Waiting for more nodes: 1 of 2")
    view = view_of(*workers, member("b0", "b"), member("c0", "c"), member("b1", "b"))
    assert forms(view)[0].members == ("a0", "a1", "b0", "b1")
    assert decide(view, "c0", last_call_over=True).is_spare


def test_a_dead_senior_goes_before_its_lease_lapses():
    view = view_of(member("a"), member("b", blames={"a": "gone"}), sitting=("a", "b"))
    assert forms(view) == [Form(("b",))]


def test_a_newcomer_neither_displaces_the_run_nor_sets_its_settings():
    unreachable = view_of(member("new", blames={"a": "unreachable"}), member("a"), sitting=("a",))
    assert forms(unreachable) == [Form(("a",))]
    different = view_of(member("new", identity=Identity(fixed={"lr": "2"})), member("a"), sitting=("a",))
    assert isinstance(decide(different, "new", last_call_over=True), TurnedAway)


def test_a_newcomer_that_ranks_first_still_yields_when_its_growth_fails():
    failed = Generation(id="g", parent=None, members=("new", "a"), newcomers=("new",), state="broken")
    members = {"new": member("new", blames={"a": "unreachable"}), "a": member("a", node_rank=1)}
    assert forms(View(members, failed)) == [Form(("a",))]


def test_a_member_that_is_only_cut_off_from_etcd_keeps_its_seat():
    view = view_of(member("a"), member("spare"), sitting=("a", "cut-off"), state="open")
    assert not has_newcomer(view, view.generation)


def test_only_founders_wait_for_the_last_call():
    assert isinstance(decide(view_of(member("a")), "a", last_call_over=False), Wait)
    assert isinstance(decide(view_of(member("a"), sitting=("a",)), "a", last_call_over=False), Form)
