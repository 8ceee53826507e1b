"""Nearly all of the soak's time goes into importing torch, so its processes import less of it."""

import sys
import types

import quick_torch  # noqa: F401

# The shape functions of the meta device, which no job here uses.
sys.modules["torch._meta_registrations"] = types.ModuleType("torch._meta_registrations")
