"""Did it really move? Tests of returns and transitions against their noise floor. Nothing here needs JAX."""
