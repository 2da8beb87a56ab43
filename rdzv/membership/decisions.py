"""Every membership decision, as a pure function of what etcd shows."""

from dataclasses import dataclass, replace
from functools import lru_cache

from rdzv.base.console import count
from rdzv.membership.records import Generation, Member, View

BEING_TIMED = "Timing this node and its link, to see whether it would make the run faster."


@dataclass(frozen=True)
class Join:
    generation: Generation


@dataclass(frozen=True)
class Form:
    members: tuple[str, ...]


@dataclass(frozen=True)
class Wait:
    reason: str
    is_spare: bool = False


@dataclass(frozen=True)
class TurnedAway:
    by: Member
    differences: list[str]


Decision = Join | Form | Wait | TurnedAway


@dataclass(frozen=True)
class Seating:
    senior: Member  # whose settings and --nnodes hold
    seated: list[Member]
    left_out: dict[str, Wait | TurnedAway]
    candidates: list[Member]  # the seated and those on standby, by seniority
    sitting: frozenset[str]  # the ids of those among them that are in the last generation

    @property
    def has_choice(self) -> bool:
        """Whether any node may be put on standby."""
        nodes = {member.node for member in self.candidates}
        return len(nodes) > self.senior.min_nodes and all(member.speed for member in self.candidates)

    def is_on_standby(self, member: Member) -> bool:
        return member.id in self.left_out and any(each.id == member.id for each in self.candidates)

    def has_timed_links(self, member: Member) -> bool:
        """The spares time the links of those that train."""
        return member.id in self.sitting or bool(member.speed and member.speed.links is not None)

    @property
    def nodes(self) -> int:
        return len({member.node for member in self.seated})

    @property
    def ranked(self) -> tuple[str, ...]:
        return tuple(member.id for member in sorted(self.seated, key=lambda member: member.node_rank))


def by_seniority(view: View) -> list[Member]:
    """Those of the last generation first, as they hold the run's state; then the rest as they arrived."""
    last = view.generation
    sitting = sorted(last.members, key=last.newcomers.__contains__) if last else []
    return [view.members[id_] for id_ in dict.fromkeys([*sitting, *view.members]) if id_ in view.members]


def is_overtaken(view: View, member: Member) -> bool:
    """Nobody starts a sweep's next job, or a script's next run, before the last one is over."""
    run = member.identity.adjustable.get("run")
    return any(
        run in each.finished or (member.sweep and each.sweep == member.sweep and each.job > member.job)
        for each in view.members.values()
    )


@lru_cache(maxsize=16)  # with a spare in the view, every step asks
def seat(view: View) -> Seating:
    """Who would be in a generation that was formed now. The view must have a member."""
    members = by_seniority(view)
    moved_on = Wait("The others have moved on to their next run.")
    left_out: dict[str, Wait | TurnedAway] = {each.id: moved_on for each in members if is_overtaken(view, each)}
    members = [member for member in members if member.id not in left_out]
    senior = members[0]
    for member in members:
        differences = member.identity.differences(senior.identity)
        if member.script != senior.script:
            differences.insert(0, f"the script: {member.script} here, {senior.script} there")
        if differences:
            left_out[member.id] = TurnedAway(senior, differences)
        elif member.aside:
            left_out[member.id] = Wait(member.aside)
    members = [member for member in members if member.id not in left_out]

    while conflict := _worst_conflict(members):
        member, others = conflict
        members.remove(member)
        left_out[member.id] = Wait(
            f"This node and {', '.join(sorted({other.name for other in others}))} cannot work together, so the "
            "run goes on without this one until they can. If it lasts, `rdzv doctor` tells why."
        )

    nodes = list(dict.fromkeys(member.node for member in members))[: senior.max_nodes]
    for member in members:
        if member.node not in nodes:
            full = f"The run has its {count(senior.max_nodes, 'node')} (--nnodes). Waiting as a spare."
            left_out[member.id] = Wait(full, is_spare=True)
    candidates, last = [member for member in members if member.node in nodes], view.generation
    sitting = {each.id for each in candidates} & set(last.members if last and last.state != "finished" else ())
    everyone = Seating(senior, candidates, left_out, candidates, frozenset(sitting))
    return _without_standby(view, everyone) if everyone.has_choice else everyone


def last_id(view: View) -> str:
    return view.generation.id if view.generation else ""


def has_asked_to_train(view: View, member: Member) -> bool:
    return member.decided_in == last_id(view) and not member.standby


def measured_step_seconds(view: View) -> float | None:
    """Of the generation that is at work, if it is whole and has been for a while."""
    if not (last := view.generation) or last.state != "open" or lapsed(view, last):
        return None
    speeds = (view.members[id_].speed for id_ in last.members)
    return next((each.step_seconds for each in speeds if each and each.measured_in == last.id), None)


def _without_standby(view: View, everyone: Seating) -> Seating:
    """A node trains or waits as before, until it says otherwise. Seniors make up the minimum of nodes."""

    def trains(node: str) -> bool:
        members = [each for each in everyone.candidates if each.node == node]
        if sitting := [each for each in members if each.id in everyone.sitting]:
            return not any(each.standby and each.decided_in == last_id(view) for each in sitting)
        return all(has_asked_to_train(view, each) for each in members)

    nodes = list(dict.fromkeys(member.node for member in everyone.candidates))
    willing = [node for node in nodes if trains(node)]
    chosen = list(dict.fromkeys([*willing, *nodes]))[: max(len(willing), everyone.senior.min_nodes)]
    waits = {
        each.id: Wait(each.standby or BEING_TIMED, is_spare=True)
        for each in everyone.candidates
        if each.node not in chosen
    }
    seated = [member for member in everyone.candidates if member.node in chosen]
    return replace(everyone, seated=seated, left_out=everyone.left_out | waits)


def _worst_conflict(members: list[Member]) -> tuple[Member, list[Member]] | None:
    """Who must go first: one seen dead or hung, else the one in most conflicts, else the most junior."""
    if not any(member.blames for member in members):
        return None
    ranked = []
    for juniority, member in enumerate(members):
        others = [other for other in members if member.id in other.blames or other.id in member.blames]
        witnesses = sum(other.blames.get(member.id) in ("gone", "hung") for other in others)
        if others:
            ranked.append((witnesses, len(others), juniority, member, others))
    return max(ranked)[3:] if ranked else None


def decide(view: View, me: str, *, last_call_over: bool) -> Decision:
    """What a member that is between generations should do."""
    if me not in view.members:
        return Wait("Registering with etcd.")
    last = view.generation
    sitting = [id_ for id_ in last.members if id_ in view.members] if last else []
    if last and last.state == "open" and me in sitting:
        return Join(last)

    seating = seat(view)
    if me in seating.left_out:
        return seating.left_out[me]
    if last and last.state != "broken" and sitting and me not in sitting:
        doing = "let this node in" if last.state == "open" else "finish the last job"
        return Wait(f"Waiting for {seating.senior.name} to {doing}.")
    if too_few := shortage(view):
        return too_few
    if me not in sitting and not last_call_over:
        return Wait("Giving other nodes a moment to arrive.")
    return Form(seating.ranked)


def shortage(view: View) -> Wait | None:
    """Why no generation can form, if there are too few nodes."""
    if not view.members:
        return Wait("Registering with etcd.")
    seating = seat(view)
    if seating.nodes >= seating.senior.min_nodes:
        return None
    names = ", ".join({member.node: member.name for member in seating.seated}.values())
    return Wait(f"Waiting for more nodes: {seating.nodes} of {seating.senior.min_nodes} here ({names}).")


def is_replaced(view: View, generation: Generation) -> bool:
    """An etcd that shows no generation has lost its data, which is no reason to stop."""
    shown = view.generation
    if shown is None or is_growing(view, generation):
        return False
    return shown.id != generation.id or shown.state == "broken"


def is_growing(view: View, generation: Generation) -> bool:
    """Whether a successor is forming that has room for all of this generation, which may work on meanwhile."""
    shown = view.generation
    if not (shown and shown.newcomers and shown.state == "open"):
        return False
    return shown.parent == generation.id and set(generation.members) <= set(shown.members)


def lapsed(view: View, generation: Generation) -> list[str]:
    return [id_ for id_ in generation.members if id_ not in view.members]


def sheds_a_node(view: View, generation: Generation) -> bool:
    """Whether one of its nodes has put itself on standby, and can be spared."""
    members = [member for id_ in generation.members if (member := view.members.get(id_))]
    if not any(member.standby and member.decided_in == generation.id for member in members):
        return False
    return last_id(view) == generation.id and any(map(seat(view).is_on_standby, members))


def has_newcomer(view: View, generation: Generation) -> bool:
    """Whether to regroup and let someone in. Not if that would shed a member that is only cut off from etcd."""
    if view.members.keys() <= set(generation.members) or lapsed(view, generation):
        return False
    return not shortage(view) and any(member.id not in generation.members for member in seat(view).seated)
