"""Fuzz targets for what reads strangers' files and messages. `__main__.py` runs one with atheris."""
