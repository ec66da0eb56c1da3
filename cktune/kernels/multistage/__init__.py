"""The multistage family: any alignment in one launch, small tiles, and fp32 by FMA."""
