"""Sizes that may change between calls. Wherever a size is typed `int`, it may also be a `Size`."""

from prims.sizes.queries import assume_le as assume_le
from prims.sizes.queries import at_most as at_most
from prims.sizes.queries import ceil_div as ceil_div
from prims.sizes.queries import common_factor as common_factor
from prims.sizes.queries import constant_factor as constant_factor
from prims.sizes.queries import divides as divides
from prims.sizes.queries import equal as equal
from prims.sizes.queries import hint as hint
from prims.sizes.queries import hints as hints
from prims.sizes.queries import identical as identical
from prims.sizes.queries import is_symbolic as is_symbolic
from prims.sizes.queries import larger as larger
from prims.sizes.queries import smaller as smaller
from prims.sizes.queries import surely_le as surely_le
from prims.sizes.queries import surely_lt as surely_lt
from prims.sizes.size import Real as Real
from prims.sizes.size import Size as Size
from prims.sizes.size import Symbolic as Symbolic
from prims.sizes.size import guarded as guarded
from prims.sizes.symbols import Symbols as Symbols
