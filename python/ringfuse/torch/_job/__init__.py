"""Horovod's view of the job: starting it, this process's place in it, and its process sets."""
