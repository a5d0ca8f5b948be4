"""The tables and figures of the paper on phase-structured learning, each as a declaration over a sweep."""
