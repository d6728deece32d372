"""Records an op's allocations and launches as a plan, and replays it."""
