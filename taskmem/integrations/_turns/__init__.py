"""One turn with memory, as the wrapper, the proxy and the middleware all take it."""
