"""Logs as they really come, turned into clean lines. Nothing here knows what a line means.

    sources    paths, folders, streams and archives, as named byte streams
    blocks     any encoding, as UTF-8 in blocks of whole lines
    skim       in a large log, only the lines that hold a known phrase, and their neighbours
    repair     colour codes, quote marks and JSON wrappers taken off
    reflow     hard wraps and lost newlines undone
    lines      launchers' prefixes taken off, leaving who spoke and what was said
    reader     the steps above, in that order

`kinds` tells a program's output from source listings, shell commands and talk.
`phrases` finds fixed phrases for `skim` and for the rules. `dumps` and `flight` read Flight Recorder
dumps. Every step streams, so memory does not grow with the log.
"""
