"""The conformance and meta suites, for any operator that has a ref. docs/testing.md shows a project that uses them."""

from refs.testing.calls import Call
from refs.testing.conformance import conformance_tests
from refs.testing.operators import Operator

__all__ = ["Call", "Operator", "conformance_tests"]
