"""`verify`: each kernel against its prims, and the whole call against the original function."""

from nvprims.tools.verification.api import verify as verify
