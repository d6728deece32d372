"""LayerNorm and RMSNorm, with what comes before and after them."""
