"""One request to a model, with memory. The wrapper, the proxy and the frameworks' adapters share this."""
