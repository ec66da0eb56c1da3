"""The operations that cktune ships, one to a folder."""
