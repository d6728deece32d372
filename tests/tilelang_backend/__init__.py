from tests.environment import require

require("tilelang")
