# Those tests run as the ranks of a job, which test_ranks.py starts.
collect_ignore = ["ranks"]
