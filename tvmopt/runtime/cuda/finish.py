"""The Makefiles that `--emit-source` wrote for bundle format 1 end by running this module."""

from pathlib import Path

from ..tools.finish import finish

finish(Path.cwd())
