"""Holds every rule to its fixture, through the reader that `explain` uses."""

import dataclasses
import io
import itertools
import re
from unittest import mock

import pytest

from rankup import causes
from rankup.causes.harmless import HARMLESS
from rankup.causes.model import Rule
from rankup.ingest.parsers.rules import RuleMatcher
from rankup.ingest.quotes import Quoter
from rankup.ingest.reader import Reader
from rankup.ingest.skim import Wanted
from rankup.ingest.sources import Source
from rankup.postmortem import explain_text
from tests.causes.fixture import FIXTURES

FAULTS = [(cause.id, rule) for cause in causes.every() for rule in cause.rules]
RULES = [rule for _, rule in FAULTS] + list(HARMLESS)
CONDITIONS = ("pattern", "unless", "during")

each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)


def read(text):
    quoter = Quoter()
    matcher = RuleMatcher(quoter)
    for line in Reader(Wanted()).read(Source("job.log", io.BytesIO(text.encode()).read)):
        quoter.advance(line)
        matcher.observe(line)
    return matcher.matches()


def lines_met(rule, text):
    return [quote.line.text for match in read(text) if match.rule is rule for quote in match.quotes]


def would_meet(rule, text, without):
    """Whether the reader offers the rule a line that it would accept, but for these conditions."""
    lenient = dataclasses.replace(rule, **dict.fromkeys(without, ""))
    accepts, answers = Rule.accepts, []

    def spy(asked, line, lead_up):
        if asked is rule:
            answers.append(accepts(lenient, line, lead_up))
        return accepts(asked, line, lead_up)

    with mock.patch.object(Rule, "accepts", spy):
        read(text)
    return any(answers)


def test_every_rule_has_a_name_of_its_own_and_a_fixture_in_the_file_of_its_cause():
    places = [(rule.name, cause) for cause, rule in FAULTS] + [(rule.name, "harmless") for rule in HARMLESS]
    assert sorted(places) == sorted((name, fixture.file) for name, fixture in FIXTURES.items())


@each_rule
def test_every_line_matches_and_every_phrase_has_a_line(rule):
    met = {text: lines_met(rule, text) for text in FIXTURES[rule.name].matches}
    assert [text for text, lines in met.items() if not lines] == []
    # Spacing counts, as it does when a large log is searched for the phrases.
    lines = [line.lower() for lines in met.values() for line in lines]
    assert [phrase for phrase in rule.phrases if not any(phrase.lower() in line for line in lines)] == []


@each_rule
def test_no_phrase_holds_another_of_its_rule(rule):
    pairs = itertools.permutations(map(str.lower, rule.phrases), 2)
    assert [longer for shorter, longer in pairs if shorter in longer] == []


@each_rule
def test_every_near_miss_misses_and_is_near(rule):
    near_misses = FIXTURES[rule.name].near_misses
    assert [text for text in near_misses if would_meet(rule, text, without=())] == []
    assert [text for text in near_misses if not would_meet(rule, text, without=CONDITIONS)] == []


@each_rule
def test_every_condition_has_a_near_miss_that_it_alone_rejects(rule):
    near_misses = FIXTURES[rule.name].near_misses
    used = [condition for condition in CONDITIONS if getattr(rule, condition)]
    assert [each for each in used if not any(would_meet(rule, text, [each]) for text in near_misses)] == []


@pytest.mark.parametrize(("cause", "rule"), FAULTS, ids=[rule.name for _, rule in FAULTS])
def test_a_line_alone_is_explained_by_its_cause(cause, rule):
    for text in FIXTURES[rule.name].matches:
        report = explain_text({"job.log": text})
        assert report.cause == cause, text
        finding = report.findings[0]
        assert finding.evidence[0].text in text
        assert not re.search(r"\{\w+\}", finding.summary)
        assert finding.remedies


@pytest.mark.parametrize("rule", HARMLESS, ids=lambda rule: rule.name)
def test_a_harmless_line_is_named_as_noise(rule):
    for text in FIXTURES[rule.name].matches:
        report = explain_text({"job.log": f"{text}\nstep 1 loss 2.30\n"})
        assert report.status == "ok", text
        assert [(noise.evidence.line, noise.reason) for noise in report.noise] == [(1, rule.says)], text


@pytest.mark.parametrize("cause", causes.every(), ids=lambda cause: cause.id)
def test_the_examples_in_the_reference_are_lines_of_the_fixture(cause):
    lines = {
        line for rule in cause.rules for text in FIXTURES[rule.name].matches for line in text.split("\n")
    }
    assert set(cause.examples) <= lines
    assert bool(cause.examples) == bool(cause.rules)


def test_patterns_keep_spaces_out_of_classes():
    for rule in RULES:
        for pattern in (rule.pattern, rule.unless, rule.during, rule.blames, rule.subject, rule.cleared_by):
            re.compile(pattern.replace(" ", " ?"))
            # A space becomes " ?", which inside a class would admit a question mark.
            assert not re.search(r"(?<!\\)\[[^]]* [^]]*\]", pattern), rule.name
