"""Running a graph in stages, on a process for each device, here and on other hosts."""
