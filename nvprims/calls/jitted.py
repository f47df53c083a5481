"""The former home of `Jitted`."""

from nvprims.function.jitted import Jitted as Jitted
