"""Kinds of error that distributed jobs and inference engines often meet, with their usual cures.

A kind is a pattern for the error's words, and the advice, which may use its groups. The first that fits
counts. tests/causes/exceptions.txt has the real wording of each.
"""

from rankup.causes.exception_kinds import broad, builds, engines, models, system, training

KINDS = (*engines.KINDS, *training.KINDS, *models.KINDS, *builds.KINDS, *system.KINDS)
BROAD_KINDS = broad.KINDS
