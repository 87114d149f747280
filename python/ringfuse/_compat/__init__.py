"""The names of Horovod, smdebug and smdistributed."""
