"""The backend "ringfuse" of torch.distributed, whose C++ side PyTorch calls c10d.

PyTorch calls one of two adapters: `backend`, or `process_group` on older releases. Both have the
`methods`, which turn PyTorch's arguments into calls on the communicators of a `group`. `work` has
the handles and futures that PyTorch gets back.
"""
