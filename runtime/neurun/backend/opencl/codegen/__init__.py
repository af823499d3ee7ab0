"""A generator of OpenCL C for each primitive."""
