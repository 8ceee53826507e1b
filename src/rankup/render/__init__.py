"""A report as people see it: terminal text, JSON, Markdown and HTML.

Every format is a pure function of a `Report`, and `redact` is a function from one report to another, so
the formats cannot disagree about what was found or what is hidden. `wording` holds the words that they
share. Any field may hold a stranger's log text: `phrases.inert` disarms control characters for all
formats, and each format escapes its own markup.

Text is printed at the end of every command, so rich is loaded only on a terminal, and Jinja2 only for HTML.
"""
