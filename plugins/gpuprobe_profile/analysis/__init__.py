"""Says why a job is slow, from its ranks' traces."""

from .report import SCHEMA, analyze_sources

__all__ = ["SCHEMA", "analyze_sources"]
