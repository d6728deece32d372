"""The description of an encoder, the same for every framework and family."""

from typing import NamedTuple


class HeadLayout(NamedTuple):
    query_heads: int
    key_heads: int  # divides `query_heads`; consecutive query heads share a head of keys and values
    head_size: int
    scale: float  # of the scores
    window: int = 0  # if set, a query sees only keys whose position differs from its own by less than this
