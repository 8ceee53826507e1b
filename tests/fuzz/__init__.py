"""Fuzz targets for the parsers that read strangers' files. `tests/fuzz/__main__.py` runs one with atheris."""
