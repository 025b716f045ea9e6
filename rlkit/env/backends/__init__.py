"""The kinds of vector env: in this process, in others, on a cluster, or another library's."""
