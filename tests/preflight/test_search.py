"""The search and the isolation of a bad host, against models of a job."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from rankup.preflight import mesh
from rankup.preflight.candidates import Repair
from rankup.preflight.messages import Dial, DialResult
from rankup.preflight.search import Search
from rankup.preflight.trial import TrialOutcome
from rankup.report import Finding

REPAIRS = [Repair(f"repair {number}", (f"cause {number}",), ()) for number in range(10)]
PASS, HANG = TrialOutcome("done"), TrialOutcome("collective", hung=True)
seeded = settings(derandomize=True, deadline=None, max_examples=200)


def run(passes, failure=HANG, suspects=()):
    tried = []

    def attempt(repairs):
        tried.append(set(repairs))
        return PASS if passes(set(repairs)) else failure

    return Search(REPAIRS, attempt).find(failure, (), suspects), tried


@seeded
@given(st.sets(st.sampled_from(REPAIRS)), st.sets(st.sampled_from([each.causes[0] for each in REPAIRS])))
def test_exactly_the_needed_repairs_are_found_whatever_is_suspected(needed, suspects):
    found, tried = run(needed.issubset, suspects=suspects)
    assert set(found) == needed
    assert len(tried) == len(set(map(frozenset, tried))) <= len(suspects) + len(REPAIRS) + 2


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


def test_one_bad_link_blames_no_host():
    for count in (3, 4, 16):
        pairs = mesh.pairs_to_test(count, exhaustive=True)
        assert pairs == list(itertools.permutations(range(count), 2))
        calls = {pair: Dial(DialResult.TIMEOUT if set(pair) == {1, 2} else DialResult.OK) for pair in pairs}
        assert mesh.isolate(calls) == mesh.Isolation((), (), ((1, 2), (2, 1)))
