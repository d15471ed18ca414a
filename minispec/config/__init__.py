"""The settings and their checks."""

from minispec.config.drafter import DrafterConfig
from minispec.config.engine import EngineConfig
from minispec.config.server import ServerConfig
from minispec.config.speculative import SpeculativeConfig

__all__ = ["DrafterConfig", "EngineConfig", "ServerConfig", "SpeculativeConfig"]
