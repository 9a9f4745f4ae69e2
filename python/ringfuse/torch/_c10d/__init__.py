"""The backend "ringfuse" of torch.distributed, whose C++ side PyTorch calls c10d.

PyTorch calls one of two adapters: `backend`, or `process_group` on older releases. Both have the
`methods`, which make calls on a `group`. `operations` turns PyTorch's arguments into the engine's,
`calls` keeps calls in order, and `work` has the handles and futures that PyTorch gets back.
"""
