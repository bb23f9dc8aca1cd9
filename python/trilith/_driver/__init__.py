"""From a function, a graph, IR or a file to a program."""
