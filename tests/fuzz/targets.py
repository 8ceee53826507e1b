"""Each takes any bytes, and raises only if a parser breaks its promise."""

import contextlib
import io
import json

from rankup import records
from rankup.agent.agent import ACTIONS, EVENTS
from rankup.control import framing, messages
from rankup.errors import UsageError
from rankup.ingest import dumps, lines, reflow, repair
from rankup.ingest.phrases import Phrases
from rankup.postmortem import explain
from rankup.render.terminal import format_report

_PHRASES = Phrases(["Connection closed by peer", "out of memory"])
_TOPICS = {
    each.name: each for each in (*vars(messages).values(), EVENTS, ACTIONS) if type(each) is messages.Topic
}


def _letters(texts):
    return "".join("".join(texts).split())


def pickles(data):
    with contextlib.suppress(UsageError):
        assert isinstance(dumps.load(b"\x80\x02" + data), dict)


def prefixes(data):
    text = data.decode(errors="replace")
    line = lines.parse("job.log", 1, text)
    assert text.endswith(lines.without_prefixes(text))
    assert line.rank is None or line.rank >= 0


def unwrapping(data):
    """Joining and splitting lines neither loses text nor adds any."""
    numbered = repair.numbered_lines(1, data)
    joined = [text for _, text in reflow.unwrap(numbered, _PHRASES)]
    assert _letters(joined) == _letters(text for _, text in numbered)
    for text in joined:
        assert len(text) > reflow.LONGEST - 200 or _letters(reflow.split(text)) == _letters([text])


def whole(data):
    with contextlib.suppress(UsageError):
        report = explain(io.BytesIO(data))
        json.dumps(report.to_dict(), ensure_ascii=False).encode()
        assert "\x1b" not in format_report(report)


def control(data):
    """A frame is refused, or is a message that can be passed on and read again."""
    try:
        frame = framing.unpack(data)
        topic = _TOPICS.get(frame["kind"], EVENTS)
        message = topic.read(frame.get("body"))
    except (framing.WireError, records.RecordError):
        return
    assert topic.read(framing.unpack(topic.pack(message)[framing.HEADER.size :])["body"]) == message


TARGETS = {target.__name__: target for target in (pickles, prefixes, unwrapping, whole, control)}
