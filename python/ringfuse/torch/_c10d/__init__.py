"""The backend "ringfuse" of torch.distributed, whose C++ side PyTorch calls c10d.

`process_group` has the methods that PyTorch calls. `operations` turns their arguments into calls to
the engine, and `work` has the handles and futures that they return.
"""
