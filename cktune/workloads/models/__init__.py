"""A Hugging Face config.json as the workload of one GPU of a server."""
