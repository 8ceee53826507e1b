"""How a log ends: in the job's start-up, in its work, or after it."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field

from rankup.causes.model import Milestone
from rankup.ingest.lines import Line
from rankup.ingest.quotes import Quote, Quoter

# All are matched against the line in lower case.
_TRAINING = re.compile(
    r"loss(?!_?scal|_?weight)[\w/]{0,16}\W{1,6}(?:is |tensor\()?(?:\d+\.\d|nan)|\bacc(?:uracy)?\W{1,4}\d+\.\d"
    r"|\b(?:iter|iteration|epoch|global.step)\W{1,3}[1-9]\d*\W+\w"
    r"|\b\d+ \d+ (?:float|half|double|bfloat16|u?int\d+) "  # a row of nccl-tests
)
_FINISHED = re.compile(
    r"(?:training|test|run|job|benchmark|inference|all.?reduce|sanity check)"
    r" (?:is |was )?(?:complete|finished|done|passed|success)"
    r"|exits successfully|is successful|successfully finished|^job '[\w-]+' succeeded"
    r"|avg bus bandwidth|out of bounds values|^(?:done|finished)\W*$"
    r"|^finished training\b|\b\d+ epochs completed in|dataset.{0,40} execution finished in"
    r"|error waiting on exit barrier"  # torchrun comes to it only once all its ranks have succeeded
)
# The last words of trainers, which may stand beside a loss.
_SUMMED_UP = re.compile(
    r"\btrain_runtime\b|`max_(?:epochs|steps)=\d+` reached|\bdone training in \d|^training progress: 100%"
    r'|"key": "run_stop"'  # MLPerf's logger
)
# A server's access log. It answers health checks, which are GETs, even without an engine.
_ANSWERED = re.compile(r'"post \S{1,200} http/[\d.]+" ([245])\d\d')
_LISTENS = re.compile(r"application startup complete|fired up and ready to roll|started httpservice at")
# vLLM's and SGLang's words as they read the weights. The groups are of the end.
_LOADS = re.compile(
    r"starting to load model |load weight (?:begin|(end))|(?:loading|weights) (took) \d"
    r"|checkpoint shards: (?:(100)|\d+)% completed"
)
_IDLE = "generation throughput: 0.0 "
# Preparing data looks like this too, so it counts only once NCCL has begun, if it ever does.
_RATE = (
    r"[\d.] ?(?:it/s|s/it|(?:img|images|samples|tokens|toks|rows?)/s|gb/s|tflop)"
    r"|(?:\(token/s\)|(?:images|samples|tokens)/sec): \d"
)
_BUSY = re.compile(
    rf"{_RATE}|\b(?:finished|done|passed|succe\w+|completed?|ok|result|step\W{{1,3}}[1-9]\d*)\b|tensor\("
)
# What to read of a large log: a few lines of WORK after each error, and the first of each milestone.
WORK = f"{_TRAINING.pattern}|{_RATE}|{_ANSWERED.pattern}| opcount "
MILESTONES = (
    *("train_runtime", "` reached", "done training in", '"run_stop"', "exits successfully"),
    *("training complete", "training finished", "Avg bus bandwidth", "execution finished in"),
    *("successfully finished", "waiting on exit barrier"),
    *("startup complete", "ready to roll", "Started HTTPService"),
)
_PREPARING = re.compile(
    r"loading|download|fetching|map\b|convert|namespace|nthread|--\w|init|rendezvous"
    r"|(?<![\d.])0%(?!.*\| *[1-9]\d*/)"
)
_JOINING = re.compile(
    r"global_rank: \d+, member|rendezvous'ing|added key: store_based|distributed init \(rank"
    r"|init (?:nccl|torch distributed) begin|is using nccl==|initializing torch ?(?:distributed|backend)"
    r"|capturing (?:the model for cuda graphs|cudagraphs for)|capture (?:\w+ ){0,2}cuda graph begin"
)
_JOINED = re.compile(r"completed store-based|is connected to \d|processes registered|rendezvous complete")
# What launchers and trainers print on the way to the first collective.
_SETTING_UP = re.compile(
    r"local_rank: \d+ - cuda_visible|distributed_backend=|^\w+_(?:addr|port|ranks|world_sizes|count)="
    r"|^group_\w+=|\b[gthi]pu available|(?:total|trainable) params|model params size"
)
_RELAUNCHED = re.compile(r"values were not passed to `accelerate|setting omp_num_threads environment")
# Two of these make a sentence, which is no sign of progress even if it has "works" or "done".
_SMALL_WORDS = re.compile(
    r"\b(?:it|this|that|but|then|when|if|so|also|still|same|again|here|there|you|we|they|just|after|works?"
    r"|should|would|never|nothing|doesn't|didn't|only|even|fine)\b"
)
_COMMON_WORDS = re.compile(
    rf"{_SMALL_WORDS.pattern}|\b(?:the|an?|is|are|was|and|or|to|of|with|for|on|in|at|me)\b"
)
_DESCRIBES_A_MACHINE = re.compile(
    r"^(?:[-*] |(?:system info|platform|os|environment|hardware)\b)|\bversion\W{1,4}\d"
)
_STEP = re.compile(r"(?i:step|iter(?:ation)?|batch|update)s?\W{0,3}(\d+)|(\d+) ?/ ?\d")
_NOT_THE_JOBS = re.compile(r"ccl version|warn|^\[w|(?<![\d.])0%|^\^c|^[#+]|\|$|before|\bhang|stuck")
_OF_A_FAILURE = re.compile(r"error|fail|fatal|abort|kill|terminat|exit|:$")
_COMPLAINS = re.compile(r"(?:\[[\w.-]{1,40}\] ?)?\[?(?:ERROR|FATAL|CRITICAL|Error)[]:](?! pip's)")
# After these a program ends: the fatal level of loggers, OpenMP's errors, a panic of Rust's main thread,
# and a script's own verdict.
_GIVES_UP = re.compile(
    r"\[?FATAL[]:]|\[?F\d{3,8} \d\d:|F \S+:\d+\]|libgomp: (?:Thread creation|Out of memory)|OMP: Error #"
    r"|thread 'main'.{0,12} panicked at|.{0,80}\bTraining failed\b"
)
# How shells, compilers and programs in C say it. Healthy jobs print these too.
_MAY_COMPLAIN = re.compile(
    r"\b(?:error|fatal)\b ?[]:#]|failed(?: for [^:]{1,40})?: \w|command not found|panicked at|cannot find -l"
    r"|: (?:no such file or directory|permission denied|invalid argument|resource temporarily unavailable"
    r"|cannot allocate memory)$|[a-z]error(?:: |$)|^value error, "
    r"|ucx error|will abort|^unable to|error response from|(?:not|n't) match|hardware error|are inconsistent"
    r"|^\w+error\(['\"]|error loading|found nan|assertion .{1,200} failed|what\(\): |_error_log: "
)
# glog and TensorFlow give the level as a letter, and DeepSpeed accepts a CUDA of another minor release.
_WARNS = re.compile(r"warn|^\[?w\d* |accepting this")
_MOST_KINDS = 10
_LINES_OF_CLEAN_UP = 10


def _is_sentence(body: str) -> bool:
    """Programs are terser, or give figures."""
    return (
        body[:1].isupper()
        and len(_COMMON_WORDS.findall(body.lower())) >= 3
        and not re.search(r"\d\.\d|[|]", body)
    )


def killed_command(body: str) -> str:
    """The command in a shell's `Killed`, if it gives one."""
    return body.partition(" Killed ")[2]


def step_of(line: Line) -> str:
    """Equal for what the ranks print about one step, as far as can be told."""
    if _ANSWERED.search(line.body.lower()):  # the requests on one connection all look alike
        return f"request {line.number}"
    step = _STEP.search(line.body)
    return step[1] or step[2] if step else line.body


@dataclass(slots=True)
class Ending:
    """What is known so far of one source's end."""

    last_step: Quote | None = None  # of the start-up
    in_nccl: bool = False  # whether that was NCCL's
    benchmark: Quote | None = None  # the heading of nccl-tests' table
    since: set[str] = field(default_factory=set)  # the kinds of line that the job has printed since either
    spoke_at: int = 0  # the position of the last line that is surely the job's own, and no error
    worked_at: int = 0  # the position of the last step, answer or result
    idle_at: int = 0  # the position at which a server last said that it had no requests
    ended_at: int = 0  # the position of the last line that is neither NCCL's nor a known error
    began_at: int = 0  # the position at which an engine or torchrun last started
    killed: set[str] = field(default_factory=set)  # the commands that the job's script ends on purpose
    loading: Quote | None = None  # where an engine began to read its weights, unless one has since finished
    complaint: Quote | None = None  # an error in words that no rule knows, among the last lines
    errors: deque[Quote] = field(default_factory=lambda: deque(maxlen=32))  # the latest that look like one
    failed_requests: list[Quote] = field(default_factory=list)  # the last few, if none was answered since
    progress: bool = False
    trained: bool = False  # progress that cannot be mistaken
    finished: bool = False
    bar_full: bool = False  # the last progress bar, unless a server has since taken over
    relaunched: bool = False  # what follows is another run's, and does not say how this one went on

    @property
    def gave_up(self) -> bool:
        """Whether the complaint is fatal by its own account, and came before the job had finished."""
        if self.finished or not self.complaint:
            return False
        return self.complaint.position > self.worked_at and bool(_GIVES_UP.match(self.complaint.line.body))

    def start_up(self, quote: Quote, *, in_nccl: bool) -> None:
        """The start-up took another step."""
        if in_nccl and not self.in_nccl:
            self.progress = self.trained
        self.last_step, self.in_nccl = quote, in_nccl or self.in_nccl
        self.relaunched, self.complaint = False, None
        self.since.clear()

    def errors_before(self, position: int) -> list[Quote]:
        """Those in words that no rule knows, just before this line."""
        return [each for each in self.errors if 0 < position - each.position <= _LINES_OF_CLEAN_UP]

    def relaunch(self) -> None:
        """A job was started."""
        self.relaunched = self.in_nccl

    def skip(self) -> None:
        """Lines were not read. They may have shown progress, so the log does not end where it stood."""
        self.last_step = self.benchmark = self.complaint = self.loading = None
        self.failed_requests = []

    def begin_benchmark(self, quote: Quote) -> None:
        """nccl-tests printed their heading."""
        self.benchmark = quote
        self.since.clear()

    def run_on(self, body: str) -> Milestone | None:
        """Learn from one of NCCL's lines that may end with the job's own output."""
        text = body.lower()
        if _TRAINING.search(text) or _FINISHED.search(text) or re.search(_RATE, text):
            self.progress = self.trained = True
            return Milestone.PROGRESS
        return None

    def output(self, body: str, quoter: Quoter) -> Milestone | None:
        """Learn from a line that is neither NCCL's nor an error. Returns the milestone that it shows."""
        text, quote = body.lower(), quoter.quote
        self.ended_at = quoter.position
        if _MAY_COMPLAIN.search(text) and not _WARNS.search(text):
            self.errors.append(quote())
        if _GIVES_UP.match(body) or (_COMPLAINS.match(body) and not self.gave_up):
            self.complaint = quote()
        elif self.complaint and quoter.position > self.complaint.position + _LINES_OF_CLEAN_UP:
            self.complaint = None
        listens = _LISTENS.search(text)
        if "%|" in text or '"post ' in text or listens:
            self.bar_full = "100%|" in text
        if "load" in text and (loads := _LOADS.search(text)):
            self.loading = None if loads.lastindex else quote()
        if " Killed " in body and len(self.killed) < _MOST_KINDS:
            self.killed.add(killed_command(body))
        if "busbw" in text and "algbw" in text and not re.search(r"\d", text):
            self.begin_benchmark(quote())
        elif _RELAUNCHED.search(text):
            self.relaunch()
        elif _SUMMED_UP.search(text):
            self.progress = self.trained = self.finished = True
            return Milestone.TRAINED
        elif answer := _ANSWERED.search(text):
            self.progress = True
            self.trained |= answer[1] == "2"
            self.failed_requests = [*self.failed_requests[-2:], quote()] if '" 500' in text else []
            return {"2": Milestone.PROGRESS, "4": Milestone.FINISHED}.get(answer[1])
        elif listens:
            self.progress = True
            return Milestone.FINISHED
        elif _IDLE in text:
            self.progress = True
            self.idle_at = quoter.position if "running: 0 reqs" in text else 0
        elif len(_SMALL_WORDS.findall(text)) >= 2 and not re.search(r"[=|]|\d\.\d{3}", text):
            return None
        elif _TRAINING.search(text) and "nthread" not in text and "namespace" not in text:
            self.progress = self.trained = True
            self.finished = False
            return Milestone.PROGRESS
        elif _FINISHED.search(text):
            self.progress = self.finished = True
            return Milestone.FINISHED
        elif _JOINED.search(text):
            if not self.in_nccl:
                self.start_up(quote(), in_nccl=False)
            return Milestone.NETWORK
        elif _JOINING.search(text):
            self.start_up(quote(), in_nccl=False)
        elif _is_sentence(body) or _DESCRIBES_A_MACHINE.search(text):
            return None
        elif _BUSY.search(text) and not _PREPARING.search(text):
            self.progress, self.spoke_at = True, quoter.position
            # A word such as "done" may as well be about the clean-up after a failure.
            return Milestone.PROGRESS if re.search(rf"{_RATE}|step", text) else None
        elif not (self.relaunched or _NOT_THE_JOBS.search(text) or _SETTING_UP.search(text)):
            words = re.sub(r"\d+", "", text)
            if re.search(r"[a-z]\W+\w", text) and not _OF_A_FAILURE.search(text):
                self.spoke_at = quoter.position
            # A line with no number may as well be a heading in a paste.
            if words != text and len(self.since) < _MOST_KINDS:
                self.since.add(words)
        return None
