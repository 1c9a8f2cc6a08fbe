"""A memory's operations, such as an add or a recall, each put together from the core's stages."""
