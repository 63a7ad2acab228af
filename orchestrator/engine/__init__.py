"""The engine: requests of token ids in, tokens out. It knows neither protobuf nor HTTP."""
