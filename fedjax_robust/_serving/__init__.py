"""A trained system: putting it together, answering with it, and storing it."""

from fedjax_robust._serving.answer import Answer
from fedjax_robust._serving.system import System

__all__ = ["Answer", "System"]
