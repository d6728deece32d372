from tests.support.environment import require

require("torch")
require("transformers")
