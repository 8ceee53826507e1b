"""Every rule carries an example and a near miss. These tests hold it to both."""

import io
import re

import pytest

from rankup import causes
from rankup.causes.harmless import HARMLESS
from rankup.ingest.parsers.rules import RuleMatcher
from rankup.ingest.quotes import Quoter
from rankup.ingest.reader import Reader
from rankup.ingest.skim import Wanted
from rankup.ingest.sources import Source
from rankup.postmortem import explain_text

RULES = {f"{cause.id}/{rule.name}": (cause.id, rule) for cause in causes.every() for rule in cause.rules}
EVERY_RULE = {name: rule for name, (_, rule) in RULES.items()} | {rule.name: rule for rule in HARMLESS}


def rules_met(text):
    quoter = Quoter()
    matcher = RuleMatcher(quoter)
    for line in Reader(Wanted()).read(Source("job.log", io.BytesIO(text.encode()).read)):
        quoter.advance(line)
        matcher.observe(line)
    return [match.rule for match in matcher.matches()]


@pytest.mark.parametrize("name", EVERY_RULE)
def test_a_rule_meets_its_example_and_not_its_near_miss(name):
    rule = EVERY_RULE[name]
    assert rule in rules_met(rule.example)
    assert rule not in rules_met(rule.near_miss)


@pytest.mark.parametrize("name", RULES)
def test_an_example_alone_is_explained_by_its_cause(name):
    cause, rule = RULES[name]
    finding = explain_text({"job.log": rule.example}).findings[0]
    assert finding.cause == cause
    assert finding.evidence[0].text in rule.example
    assert "{" not in finding.summary
    assert finding.remedies


@pytest.mark.parametrize("rule", HARMLESS, ids=lambda rule: rule.name)
def test_a_harmless_line_is_named_as_noise(rule):
    report = explain_text({"job.log": f"{rule.example}\nstep 1 loss 2.30\n"})
    assert report.status == "ok"
    assert [(noise.evidence.line, noise.reason) for noise in report.noise] == [(1, rule.says)]


def test_rule_names_are_unique():
    names = [rule.name for rule in EVERY_RULE.values()]
    assert len(set(names)) == len(names)


def test_patterns_compile_and_keep_spaces_out_of_classes():
    for rule in EVERY_RULE.values():
        for pattern in (rule.pattern, rule.unless, rule.during, rule.blames):
            re.compile(pattern.replace(" ", " ?"))
            # A space becomes " ?", which inside a class would admit a question mark.
            assert not re.search(r"(?<!\\)\[[^]]* [^]]*\]", pattern), rule.name
