"""The `sliceway` command."""

import os

# gRPC reads this when it is imported. Ray forks only to start other programs, for which gRPC's fork
# handlers do nothing but log a line each time.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
