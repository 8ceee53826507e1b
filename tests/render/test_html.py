import re
from dataclasses import replace

import pytest

from rankup import causes
from rankup.render.html import format_html
from rankup.report import Attempt, Finding, Link, Measurement, Period, Rank, Report, Waiting
from tests.render.browser import Browser
from tests.render.samples import (
    CONTROLS,
    MARKUP,
    broken_job,
    has_control_characters,
    long_job,
    sweep,
    with_text,
)
from tests.support.needs import need_program

BOX = "e.getBoundingClientRect().toJSON()"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    need_program("chromium", "chromedriver")
    browser = Browser(tmp_path_factory.mktemp("browser"))
    try:
        browser.start()
        yield browser
    finally:
        browser.close()


@pytest.mark.parametrize(("hosts", "per_host"), [(2, 1), (128, 8), (1024, 1), (2, 512)])
def test_the_fault_is_marked_in_every_figure_at_every_size(browser, hosts, per_host):
    report = broken_job(hosts, per_host)
    (rank,), (host,) = report.findings[0].ranks, report.findings[0].hosts
    browser.open(format_html(report))
    assert browser.each("section", "e.id")[0] == "summary"
    assert browser.each("#summary .shell")[0] == "export NCCL_SOCKET_IFNAME==eth1"
    assert browser.each("#summary", BOX)[0]["bottom"] < 800
    assert browser.each(".link.broken title") == [f"rank {rank - 1} to rank {rank}: NET/Socket"]
    assert browser.each(".rank.at-fault") == [str(rank)]
    assert browser.each(".host.at-fault text") == [host]
    assert host in browser.each(".map .weak text")
    assert browser.each(".map rect.slow") == [
        f"GPU {min(per_host, 8) - 1} of {host}: 192 TFLOP/s; its peers 400 TFLOP/s"
    ]
    slow_links = browser.each(".chord.slow")
    assert len(slow_links) == min(hosts - 1, 14)
    assert all(host in each for each in slow_links)
    assert browser.each("#summary .shell")[-1] == f"--exclude={host}"
    assert len(browser.each(".roster i")) == hosts * per_host
    assert browser.each(".roster .at-fault", "e.title") == [f"rank {rank} on {host}: init"]
    assert host in browser.each(".matrix .row")
    assert browser.each(".stack summary b")[0] == f"rank {rank}"
    assert "NCCL WARN" in browser.each("#evidence .marked")[0]
    for mark in (".cross", ".roster .at-fault", ".matrix rect.failed"):
        assert min(min(box["width"], box["height"]) for box in browser.each(mark, BOX)) > 3.5
    assert min(box["height"] for box in browser.each("svg text", BOX)) >= 6
    assert browser.evaluate("document.body.scrollHeight") < 5500
    assert browser.evaluate("performance.getEntriesByType('resource')") == browser.complaints() == []


@pytest.mark.parametrize("width", [380, 1200])
def test_long_text_never_widens_the_page(browser, width):
    browser.open(format_html(with_text(broken_job(4, 8), "x" * 300)), width=width)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(("world", "attempts", "width"), [(4, 3, 1200), (1024, 40, 1200), (1024, 3, 380)])
def test_the_timeline_puts_everything_at_its_time_and_shows_the_slow_rank(browser, world, attempts, width):
    report = long_job(world, attempts)
    browser.open(format_html(with_text(report, MARKUP) if width < 400 else report), width=width)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.complaints() == browser.each("#timeline :is(script, img)") == []
    if width < 400:
        return
    (lane,) = browser.each(".lane.attempts", BOX)

    def hours(selector, edge):
        return [9 * (box[edge] - lane["left"]) / lane["width"] for box in browser.each(selector, BOX)]

    starts = [each.start / 3600 for each in report.attempts]
    assert hours(".lane .running", "left") == pytest.approx(starts, abs=0.03)
    assert hours(".lane .restart", "right") == pytest.approx(starts[1:], abs=0.03)
    assert hours(".lane .stall", "left") == pytest.approx([at + 4.5 / attempts for at in starts], abs=0.03)
    assert hours(".axis span", "left") == pytest.approx([0, 2, 4, 6, 8], abs=0.03)
    assert browser.each(".axis span") == ["0 s", "2 h", "4 h", "6 h", "8 h"]
    assert len(browser.each(".lane .failure")) == attempts - 1
    assert browser.each(".lanes .slow") == [f"rank {world // 2}"]
    at_the_end = browser.each(".lane.waiting i:last-child", "[e.className, e.title]")
    assert [title.split(":")[0] for style, title in at_the_end if style == "wait-0"] == [
        f"rank {world // 2} waited 2%"
    ]
    assert browser.each("#timeline", BOX)[0]["height"] < 1100


@pytest.mark.parametrize(
    ("stalls", "lost"),
    [((), 40), ((Period(300, 300),), 340), ((), 640)],
    ids=["crashed", "stalled", "never trained"],
)
def test_a_restart_lasts_until_training_goes_on(stalls, lost):
    attempts = (Attempt(1, 0, 600, "rank-stalled", lost_seconds=lost, stalls=stalls), Attempt(2, 601, 600))
    assert "restart: 40 s from 10 min" in format_html(Report("run", "ok", attempts=attempts))


def luminance(colour):
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast(browser, scheme):
    browser.open(format_html(broken_job()), scheme=scheme)
    behind = """(function behind(e) {
        const colour = getComputedStyle(e).backgroundColor;
        return colour.startsWith("rgba") ? behind(e.parentElement) : colour;
    })(e)"""
    pairs = browser.each(
        "h1, p, pre, samp, td, .badge, .muted, .roster i", f"[getComputedStyle(e).color, {behind}]"
    )
    assert (luminance(pairs[0][1]) < 0.5) == (scheme == "dark")
    for pair in pairs:
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair


def test_a_known_cause_is_explained():
    html = format_html(Report("explain", "failed", (Finding("p2p-limit", "certain", ""),)))
    assert causes.get("p2p-limit").title in html


def test_no_field_becomes_markup(browser):
    elements = "e.tagName + ' ' + e.getAttributeNames()"
    browser.open(format_html(with_text(broken_job(), "a\nb")))
    expected = browser.each(":not(code)", elements)
    html = format_html(with_text(broken_job(), MARKUP + CONTROLS))
    browser.open(html)
    assert browser.each(":not(code)", elements) == expected
    assert "<script>document.title=1</script><img src=x> &amp; {{ 7*7 }}" in browser.each(".marked")[0]
    assert not has_control_characters(html)
    assert browser.complaints() == []


def test_curves_stay_inside_their_charts_and_faster_is_higher(browser):
    browser.open(format_html(Report("bench", "ok", measurements=sweep())))
    slow, fast, slow_time, fast_time = browser.each("polyline", BOX)
    assert fast["top"] < slow["top"]
    assert fast_time["top"] > slow_time["top"]
    overhangs = browser.each(
        ".chart text, .chart circle",
        "((a, b) => Math.max(b.left - a.left, a.right - b.right, b.top - a.top, a.bottom - b.bottom))"
        "(e.getBoundingClientRect(), e.closest('svg').getBoundingClientRect())",
    )
    assert max(overhangs) <= 0


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({}, "no failure found"),
        ({"links": (Link(0, 1, "SHM"), Link(2, 2, "SHM", broken=True))}, "unknown host"),
        ({"attempts": (Attempt(1, -5, float("inf")), Attempt(2, float("nan"), 1))}, "Attempt 2"),
        ({"waiting": (Waiting(0, 1, (None, 7.0)), Waiting(1, 1))}, "rank 1 waited 100%"),
        ({"ranks": (Rank(0, "alone"),)}, "alone"),
        ({"ranks": tuple(Rank(n, "", f"step {n}", n) for n in range(1024))}, "1,014 other stages"),
        ({"measurements": (Measurement("gloo", "barrier", 0, 9.0, 0.0, 0.0),)}, "barrier"),
        ({"measurements": tuple(replace(point, busbw=0.0, time_us=1.0) for point in sweep())}, "1 µs"),
    ],
)
def test_a_sparse_or_odd_report_still_renders(parts, expected):
    assert expected in format_html(Report("explain", "ok", **parts))
