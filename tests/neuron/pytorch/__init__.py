from tests.environment import require

require("torch")
