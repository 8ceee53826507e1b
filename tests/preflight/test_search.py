"""The search and the isolation of a bad host, against models of a job."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from rankup.preflight import mesh
from rankup.preflight.deadline import NEVER
from rankup.preflight.locate import locate
from rankup.preflight.messages import Dial, DialResult
from rankup.preflight.repair import Repair
from rankup.preflight.search import Search
from rankup.preflight.trial import TrialOutcome
from rankup.report import Finding

REPAIRS = [Repair(f"repair {number}", (f"cause {number}",), ()) for number in range(10)]
PASS, HANG = TrialOutcome("done"), TrialOutcome("collective", hung=True)
seeded = settings(derandomize=True, deadline=None, max_examples=200)


def run(passes, failure=HANG, suspects=()):
    tried = []

    def attempt(repairs, deadline):
        tried.append(set(repairs))
        return PASS if passes(set(repairs)) else failure

    search = Search(attempt, NEVER)
    search.know((), failure)
    return search.find(REPAIRS, (), suspects), tried


@seeded
@given(st.sets(st.sampled_from(REPAIRS)), st.sets(st.sampled_from([each.causes[0] for each in REPAIRS])))
def test_exactly_the_needed_repairs_are_found_whatever_is_suspected(needed, suspects):
    found, tried = run(needed.issubset, suspects=suspects)
    assert set(found) == needed
    assert len(tried) <= len(suspects) + len(REPAIRS) + len(needed) + 2


def test_the_evidence_is_followed_first():
    failure = TrialOutcome("init", found=Finding("cause 7", "certain", ""))
    found, tried = run(lambda repairs: REPAIRS[7] in repairs, failure, suspects={"cause 1"})
    assert (found, tried[0]) == ((REPAIRS[7],), {REPAIRS[7]})


def test_the_cheaper_of_two_cures_wins():
    assert run(lambda repairs: repairs & {REPAIRS[2], REPAIRS[8]})[0] == (REPAIRS[2],)


def test_a_candidate_that_does_harm_does_not_hide_the_cure():
    assert run(lambda repairs: REPAIRS[5] in repairs and REPAIRS[9] not in repairs)[0] == (REPAIRS[5],)


def test_each_candidate_is_tried_before_giving_up():
    found, tried = run(lambda _: False)
    assert found is None
    assert all({repair} in tried for repair in REPAIRS)


@seeded
@given(st.integers(3, 300), st.data(), st.sampled_from([(0,), (1,), (0, 1)]))
def test_one_bad_host_is_isolated_with_linear_work(count, data, ends):
    bad, pairs = data.draw(st.integers(0, count - 1)), mesh.pairs_to_test(count)
    assert len(set(pairs)) == len(pairs) <= 7 * count
    calls = {
        pair: Dial(DialResult.TIMEOUT if any(pair[end] == bad for end in ends) else DialResult.OK)
        for pair in pairs
    }
    assert mesh.isolate(calls) == mesh.Isolation((bad,) * (1 in ends), (bad,) * (0 in ends), ())


@seeded
@given(st.integers(3, 200), st.data())
def test_trials_of_pairs_find_the_bad_hosts(count, data):
    bad = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=max((count - 1) // 4, 1)))
    rounds = []

    def attempt(groups):
        rounds.append([node for group in groups for node in group])
        return [HANG if bad.intersection(group) else PASS for group in groups]

    found = locate([(node,) for node in range(count)], attempt)
    assert found.at_fault == tuple(sorted(bad))
    assert len(bad.intersection(found.sample)) == 1
    assert len(rounds) <= (2 if count > 5 else 4)
    assert all(len(nodes) == len(set(nodes)) for nodes in rounds)


def test_a_fault_of_every_host_names_none_and_still_gives_a_pair_to_search_on():
    found = locate([(0, 1), (2, 3), (4, 5), (6, 7), (8, 9)], lambda groups: [HANG] * len(groups))
    assert (found.at_fault, len(found.sample), found.failure) == ((), 4, HANG)


def test_one_bad_link_blames_no_host():
    for count in (3, 4, 16):
        pairs = mesh.pairs_to_test(count, exhaustive=True)
        assert pairs == list(itertools.permutations(range(count), 2))
        calls = {pair: Dial(DialResult.TIMEOUT if set(pair) == {1, 2} else DialResult.OK) for pair in pairs}
        assert mesh.isolate(calls) == mesh.Isolation((), (), ((1, 2), (2, 1)))
