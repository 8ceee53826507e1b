"""rankup gets a distributed training job running, or says exactly why it cannot."""

__version__ = "0.1.0"
