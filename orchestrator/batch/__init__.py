"""The offline job: a file of OpenAI requests in, a file of records out."""
