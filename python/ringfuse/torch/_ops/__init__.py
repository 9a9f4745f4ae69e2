"""One file for each collective, with its blocking, asynchronous and differentiable forms."""
