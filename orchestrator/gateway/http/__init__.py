"""The HTTP port: OpenAI's API as a thin layer over the request path, with health and metrics."""
