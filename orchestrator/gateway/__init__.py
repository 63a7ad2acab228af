"""The front door: gRPC, and everything that handles text."""
