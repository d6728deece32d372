"""Checks that a recent enough Paddle is installed."""

from fusedlayers.adapter.optional_framework import framework_installed

_OLDEST = (3, 3)
_SOURCE_BUILD = (0, 0)
_HOW_TO_INSTALL = (
    "For a GPU: pip install paddlepaddle-gpu==3.3.1 -i https://www.paddlepaddle.org.cn/packages/stable/cu126/"
    " (PyPI's paddlepaddle-gpu stops at 2.6.2). For the CPU: pip install 'paddlepaddle>=3.3'"
)


def why_paddle_is_unusable() -> str | None:
    found = "none is installed"
    if framework_installed("paddle"):
        import paddle

        version = tuple(map(int, paddle.__version__.split(".")[:2]))
        if version >= _OLDEST or version == _SOURCE_BUILD:
            return None
        found = f"{paddle.__version__} is installed"
    return f"fusedlayers_paddle needs Paddle 3.3 or later, but {found}. {_HOW_TO_INSTALL}"
