__version__ = "1.4.0"  # The release that brought the smddp back end, which scripts test for.
