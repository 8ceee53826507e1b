"""Reads logs as they really come, and Flight Recorder dumps. `rankup.diagnose` draws the conclusions.

    sources    paths, directories, streams and archives, as named byte streams
    files      each of those by its kind: a log, a dump or a saved report

From a log's bytes to clean lines, which `reader` does in this order:

    blocks     UTF-8 in blocks of whole lines
    skim       in a large log, only the lines that hold a known phrase (`phrases`), their neighbours, and a
               few steps from the `gaps` between those `spans`
    repair     colour codes, quote marks and JSON wrappers taken off
    reflow     hard wraps and lost newlines undone
    lines      launchers' prefixes taken off, leaving who spoke and what was said

`log` feeds those lines to the `parsers`, which keep some as `quotes`. `kinds` tells a program's output from
source listings, shell commands and talk. Every step streams, so memory does not grow with the log.

`dumps` loads a dump safely, and `flight` knows what each release of torch records in one.
"""
