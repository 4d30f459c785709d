"""The five parts of an explanation in plain sentences, for one member or for several seeds.

Over seeds, each figure is the median of those seeds that the sentence counts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

from jaxattn.analysis.accounts.facts import Account, Carrier, Cause, Kind, Part, When
from jaxattn.analysis.accounts.headline import over_seeds
from jaxattn.analysis.accounts.wording import counted, delay, interval, listed, percent, whole

_MOST_SHORTCUTS = 3
_MOST_KINDS = 2
_STANDS_OUT = 1.5  # A head's share of the answer, over that of a typical other.


class Statement(NamedTuple):
    """A sentence or two, and the `figure` of the report that shows it, at the given `view`."""

    text: str
    figure: str
    view: dict[str, Any]
    starts_line: bool = False


def statements(seeds: Sequence[Account]) -> dict[Part, list[Statement]]:
    """What there is to say under each part. Where a seed has nothing, it says why."""
    parts: dict[Part, Iterator[Statement]] = {
        "shortcuts": _shortcuts(seeds),
        "transition": _transition(seeds),
        "heads": _heads(seeds),
        "causes": _causes(seeds),
        "data": _data(seeds),
    }
    return {part: [*said, *_gaps(seeds, part)] for part, said in parts.items()}


def _in_seeds(count: int, seeds: Sequence[Account], clause: str) -> str:
    if len(seeds) == 1:
        return clause[0].upper() + clause[1:]
    return f"In {count} of {len(seeds)} seeds, {clause}"


def _gaps(seeds: Sequence[Account], part: Part) -> Iterator[Statement]:
    members = defaultdict(list)
    for account in seeds:
        if part in account.gaps:
            members[account.gaps[part]].append(account.member)
    for reason, its_members in members.items():
        text = reason
        if len(its_members) < len(seeds):
            noun = "Member" if len(its_members) == 1 else "Members"
            text = f"{noun} {listed(map(str, its_members))}: {reason}"
        yield Statement(text, "behaviour", {"member": its_members[0]})


def _shortcuts(seeds: Sequence[Account]) -> Iterator[Statement]:
    """Of a shortcut that a member took more than once, the longest span counts."""
    by_words: dict[str, dict[int, Any]] = defaultdict(dict)
    for account in seeds:
        for one in sorted(account.shortcuts, key=lambda one: one.end - one.start):
            by_words[one.words][account.member] = one
    commonest = sorted(by_words.values(), key=len, reverse=True)[:_MOST_SHORTCUTS]
    for by_member in sorted(commonest, key=lambda taken: min(one.start for one in taken.values())):
        taken = list(by_member.values())
        first = taken[0]
        start = whole(*(one.start for one in taken))
        end = whole(*(one.end - 1 for one in taken))
        strength = percent(*(one.strength for one in taken))
        baseline = percent(*(one.baseline for one in taken))
        clause = f"from step {start} to {end} the model took a shortcut: {first.words}."
        evidence = f"Where that is wrong, it still gave that answer {strength} of the time"
        if first.measure == "weight":
            evidence = f"That had {strength} of the weight in its answers"
        text = f"{_in_seeds(len(taken), seeds, clause)} {evidence}, against {baseline}"
        view = {"member": next(iter(by_member)), "step": (first.start + first.end) // 2}
        yield Statement(f"{text} {first.baseline_name}.", "behaviour", view)


def _transition(seeds: Sequence[Account]) -> Iterator[Statement]:
    learnt = {account.member: account.transition for account in seeds if account.transition}
    if not learnt:
        return
    member, first = next(iter(learnt.items()))
    if len(seeds) > 1:
        timelines = [account.timeline for account in seeds if account.timeline]
        yield Statement(f"{over_seeds(timelines, first.goal)}.", "turning", {"member": member})
        text = ""
    elif first.low is None:
        text = f"It {first.goal} by step {first.step:,}. "
    else:
        bounds = interval(first.low, first.high)
        text = f"It {first.goal} at step {first.step:,} ({first.basis}: {bounds}). "
    accuracy = percent(*(one.accuracy for one in learnt.values()))
    baseline = percent(*(one.baseline for one in learnt.values()))
    who = "it gets" if len(seeds) == 1 else "those seeds get"
    text += f"At the end {who} {accuracy} of {first.examples} right, against {baseline} "
    yield Statement(f"{text}{first.baseline_name}.", "behaviour", {"member": member})

    if len(first.sets) > 1:
        text = f"The rule carries to each evaluation set: {listed(first.sets)}."
        yield Statement(text, "behaviour", {"member": member})
    elif not first.harder:
        text = "No harder examples were tried, so how far the rule carries is not known."
        yield Statement(text, "behaviour", {"member": member})
    timeline = seeds[0].timeline
    if first.harder and timeline:
        harder = {
            name: median(one.harder[name] for one in learnt.values()) for name in first.harder
        }
        text = _how_far_it_carries(harder, timeline.rules.systematic)
        text += " That is on examples that no shortcut solves"
        if timeline.rules.by:
            text += f", at the {timeline.rules.by} where it does worst"
        text += f". Guessing gets {percent(first.chance or 0)}."
        yield Statement(text, "harder", {"member": member})


def _how_far_it_carries(accuracies: dict[str, float], bar: float) -> str:
    described = {name: f"{name} ({percent(share)} right)" for name, share in accuracies.items()}
    passed = [described[name] for name, share in accuracies.items() if share >= bar]
    failed = [described[name] for name, share in accuracies.items() if share < bar]
    clauses = [f"carries to {listed(passed)}"] if passed else []
    if failed:
        clauses.append(f"falls short of {percent(bar)} on {listed(failed)}")
    return f"Beyond what it was trained on, the rule {', but '.join(clauses)}."


def _heads(seeds: Sequence[Account]) -> Iterator[Statement]:
    """One member's carriers are each described. Of several seeds, the top ones are summed up."""
    times: tuple[When, ...] = ("before", "after")
    for when in times:
        by_member = {
            account.member: [one for one in account.heads if one.when == when] for account in seeds
        }
        by_member = {member: carriers for member, carriers in by_member.items() if carriers}
        if not by_member:
            continue
        member, own = next(iter(by_member.items()))
        groups = [[carrier] for carrier in own]
        if len(seeds) > 1:
            groups = [[carriers[0] for carriers in by_member.values()]]
        for rank, carriers in enumerate(groups):
            view = {"member": member, "step": carriers[0].step, "head": carriers[0].name}
            share = _share(carriers, seeds, is_first=rank == 0)
            yield Statement(share, "carriers", view, starts_line=True)
            figure = "attended" if carriers[0].target else "carriers"
            yield Statement(_attention(carriers, seeds), figure, view)
            if all(carrier.scores for carrier in carriers):
                yield Statement(_type(carriers, seeds), "types", view)
    if any(account.heads for account in seeds):
        member = next(account.member for account in seeds if account.heads)
        text = "A head's share is what its output alone does to the answer. Shares can overlap."
        yield Statement(text, "carriers", {"member": member}, starts_line=True)


def _share(carriers: Sequence[Carrier], seeds: Sequence[Account], is_first: bool) -> str:
    first = carriers[0]
    share = percent(*(one.share for one in carriers))
    if not is_first:
        return f"Head {first.name} carries {share} then."
    who = f"head {first.name}"
    if len(seeds) > 1:
        names = Counter(one.name for one in carriers).most_common()
        who = f"the top head ({', '.join(f'{name} in {count}' for name, count in names)})"
    step = whole(*(one.step for one in carriers))
    text = f"{first.when.capitalize()}, at step {step}, {who} carries {share} of the answer"
    others = [one.others_share for one in carriers if one.others_share is not None]
    if not others:
        return f"{text}, and there is no other head."
    text += f", against {percent(*others)} for a typical other head"
    is_spread = median(one.share for one in carriers) < _STANDS_OUT * median(others)
    return f"{text}, so the work is spread." if is_spread else f"{text}."


def _attention(carriers: Sequence[Carrier], seeds: Sequence[Account]) -> str:
    targets = Counter(one.target for one in carriers if one.target)
    if not targets:
        return "Its attention fits none of the simple patterns that were tried."
    ((target, count),) = targets.most_common(1)
    alike = [one for one in carriers if one.target == target]
    attention = percent(*(one.attention or 0 for one in alike))
    uniform = percent(*(one.attention_uniform or 0 for one in alike))
    clause = f"it gives {attention} of its attention to {target} (even attention: {uniform})."
    return _in_seeds(count, seeds, clause)


def _type(carriers: Sequence[Carrier], seeds: Sequence[Account]) -> str:
    scores = [one.scores for one in carriers if one.scores]
    kinds = Counter(one.clear_as for one in scores if one.clear_as)
    kind, count = kinds.most_common(1)[0] if kinds else (None, len(scores))
    alike = [one for one in scores if one.clear_as == kind]

    sign = -1 if kind == "positional" else 1
    lean = median(sign * (one.symbolic - one.positional) for one in alike)
    control = median(sign * (one.symbolic_shuffled - one.positional_shuffled) for one in alike)
    verdict = {
        "positional": "it is more positional (it keeps to a place) than",
        "symbolic": "it is more symbolic (it follows a token) than",
        None: "it is not clearly more symbolic or more positional than",
    }[kind]
    score = f"the {kind or 'symbolic'} score"
    clause = f"{verdict} with shuffled weights: {score} leads by {lean:.2f}, against {control:.2f}."
    return _in_seeds(count, seeds, clause)


def _causes(seeds: Sequence[Account]) -> Iterator[Statement]:
    tested = [account for account in seeds if account.causes]
    if not tested:
        return
    frozen, placebo, beyond = tested[0].causes
    heads = listed(frozen.heads)
    placebos = listed(placebo.heads)
    pairs = f"{counted(frozen.pairs, 'pair')} of forks of this one model"
    if len(tested) > 1:
        heads = "each seed's carrying heads"
        placebos = "its weakest other heads"
        pairs = counted(frozen.pairs, "seed")
    start = whole(*(account.causes[0].start for account in tested))
    text = (
        f"With {heads} frozen from step {start}, the rule comes {_delay(frozen)}, over {pairs}. "
        f"With {placebos} frozen instead, as a placebo, it comes {_delay(placebo)}."
    )
    view = {"member": tested[0].member}
    yield Statement(text, "delays", view)
    yield Statement(_verdict(frozen, beyond), "delays", view)


def _delay(cause: Cause) -> str:
    if cause.verdict == "same":
        return "at the very same step"
    if cause.delay is None:
        return f"too late to compare, after step {cause.stop:,}"
    remark = ""
    if cause.censored:
        remark = f"; in {counted(cause.censored, 'pair')} a fork ended without it"
    return delay(cause.delay, cause.low, cause.high, remark)


def _verdict(frozen: Cause, beyond: Cause) -> str:
    if frozen.verdict == beyond.verdict == "later":
        return (
            "So those heads' learning helps to cause the change: with them frozen, the rule comes "
            f"{_delay(beyond)} than with the placebo."
        )
    if frozen.verdict == beyond.verdict == "sooner":
        return "So those heads' learning did not cause the change: it held it back."
    if frozen.verdict == "later":
        return (
            "So freezing them delays it, but the evidence does not decide whether they matter more "
            "than the placebo."
        )
    return "So the evidence does not decide whether those heads caused it."


def _data(seeds: Sequence[Account]) -> Iterator[Statement]:
    tested = [account for account in seeds if account.data]
    if not tested:
        return
    firsts = [account.data[0] for account in tested]
    view = {"member": tested[0].member}
    window = f"from step {whole(*(one.start for one in firsts))} to "
    window += whole(*(one.stop for one in firsts))
    clauses = []
    for effect, verb in (("pushed", "pushed it on"), ("held back", "held it back")):
        kinds = _clear_kinds(tested, effect, len(seeds))
        if kinds:
            clauses.append(f"{listed(kinds)} {verb}")
    if not clauses:
        text = f"No kind of training example clearly did more than a random choice, {window}."
        yield Statement(text, "kinds", view)
        return
    yield Statement(f"In training {window}, {', while '.join(clauses)}.", "kinds", view)
    correlation = median(one.correlation for one in firsts)
    text = (
        "Each figure is the effect on its errors, in standard deviations of that of a random group "
        "of the same size. These estimates agree with real retrainings (rank correlation "
        f"{correlation:.2f}), and hold for those steps only."
    )
    yield Statement(text, "kinds", view)


def _clear_kinds(tested: Sequence[Account], effect: str, seeds: int) -> list[str]:
    """The strongest kinds that have this effect in most of the seeds that were tested."""
    by_name: dict[str, list[Kind]] = defaultdict(list)
    for account in tested:
        for kind in account.data:
            if kind.effect == effect:
                by_name[kind.kind].append(kind)
    sizes = {
        name: median(abs(one.z_score) for one in kinds)
        for name, kinds in by_name.items()
        if 2 * len(kinds) > len(tested)
    }
    described = []
    for name in sorted(sizes, key=lambda name: -sizes[name])[:_MOST_KINDS]:
        count = f", in {len(by_name[name])} of {seeds} seeds" if seeds > 1 else ""
        described.append(f"{name} ({sizes[name]:.1f}{count})")
    return described
