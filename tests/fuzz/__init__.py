"""Fuzz targets for what reads strangers' files and messages. `tests/fuzz/__main__.py` runs one with atheris."""
