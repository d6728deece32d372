"""What `explain` returns, under the path that programs import and pickles name."""

from fusedlayers.adapter.explanation import ExplainedCall, Explanation

__all__ = ["ExplainedCall", "Explanation"]
