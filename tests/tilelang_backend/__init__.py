from tests.support.environment import require
from tests.tilelang_backend.header import precompile_when_needed

require("tilelang")
precompile_when_needed()
